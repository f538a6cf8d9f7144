package migrate

import (
	"fmt"
	"regexp"
	"slices"
	"time"

	"github.com/stretchr/testify/assert"
)

// wantedPod is one that kubelet runs. It has one container, and its name is its UID.
type wantedPod struct {
	name, handler string
	nodeNetwork   bool
	grace         int64
	// crashes gets one more dead container from each kubelet.
	crashes, crashed bool
	// once has restartPolicy: Never, and is finished when it has been stopped.
	once, started, finished bool
	// failsOn is the socket of a server under which its container exits at once.
	failsOn     string
	unadoptable bool
}

type fakeSandbox struct {
	id, maker      string
	pod            *wantedPod
	ready, adopted bool
	containers     []*fakeContainer
}

type fakeContainer struct {
	id, maker string
	running   bool
	created   time.Time
}

func (s *fakeSandbox) seenBy(socket string) bool {
	return s.maker == socket || s.adopted && socket == ourSocket
}

// containersOn leaves out those that criserver has made in a pod of cri-dockerd's, if that one asks.
func (s *fakeSandbox) containersOn(socket string) []*fakeContainer {
	return slices.DeleteFunc(slices.Clone(s.containers), func(c *fakeContainer) bool {
		return !s.seenBy(socket) || c.maker != socket && socket != ourSocket
	})
}

var (
	flagInFile = regexp.MustCompile(`--container-runtime-endpoint=unix://([^\s"]+)`)
	keyInFile  = regexp.MustCompile(`containerRuntimeEndpoint: "?unix://([^\s"]+)`)
)

func (n *fakeNode) startKubelet() {
	n.kubeletArgs, n.kubeletSocket = []string{"/usr/bin/kubelet", "--config=" + kubeletConfig}, pluginSocket
	if key := keyInFile.FindStringSubmatch(n.files.Text(kubeletConfig)); key != nil {
		n.kubeletSocket = key[1]
	}
	if flag := flagInFile.FindStringSubmatch(n.files.Text(kubeletFlags)); flag != nil {
		n.kubeletArgs, n.kubeletSocket = append(n.kubeletArgs, flag[0]), flag[1]
	}
	for _, pod := range n.wanted {
		pod.crashed = false
	}
}

func (n *fakeNode) serves(socket string) bool {
	unit := n.units[serviceAt[socket]]
	return unit != nil && unit.active && (socket != pluginSocket || n.pluginOn)
}

// settle lets criserver adopt and kubelet act, and checks that no pod runs twice.
func (n *fakeNode) settle() {
	if n.serves(ourSocket) && n.adopts && !n.serves(dockerdSocket) {
		for _, sandbox := range n.sandboxes {
			sandbox.adopted = sandbox.maker == dockerdSocket && !sandbox.pod.unadoptable
		}
	}
	for _, pod := range n.wanted {
		if n.units["kubelet.service"].active && n.serves(n.kubeletSocket) {
			n.syncPod(pod)
		}
		copies := 0
		for _, sandbox := range n.sandboxes {
			for _, container := range sandbox.containers {
				if sandbox.pod == pod && container.running {
					copies++
				}
			}
		}
		assert.LessOrEqual(n.t, copies, 1, "%s runs twice", pod.name)
	}
}

func (n *fakeNode) syncPod(pod *wantedPod) {
	socket := n.kubeletSocket
	cgroup := "/sys/fs/cgroup/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod" + pod.name + ".slice/cgroup.procs"
	n.files.Set("/var/lib/kubelet/pods/"+pod.name+"/etc-hosts", "")
	if n.runningID(pod.name, socket) != "" || pod.crashed {
		return
	}
	if pod.finished = pod.once && pod.started; pod.finished {
		delete(n.files, cgroup)
		return
	}
	n.files.Set(cgroup, "")
	index := slices.IndexFunc(n.sandboxes, func(s *fakeSandbox) bool { return s.pod == pod && s.ready && s.seenBy(socket) })
	if index < 0 {
		index, n.sandboxes = len(n.sandboxes), append(n.sandboxes, &fakeSandbox{id: n.newID(), maker: socket, pod: pod, ready: true})
	}
	pod.started, pod.crashed = true, pod.crashes || pod.failsOn == socket
	n.sandboxes[index].containers = append(n.sandboxes[index].containers, &fakeContainer{id: n.newID(), maker: socket, running: !pod.crashed, created: time.Now()})
}

func (n *fakeNode) newID() string {
	n.lastID++
	return fmt.Sprint("id", n.lastID)
}

// runningID returns the pod's running container as a server sees it, or "".
func (n *fakeNode) runningID(pod, socket string) string {
	for _, sandbox := range n.sandboxes {
		for _, container := range sandbox.containersOn(socket) {
			if sandbox.pod.name == pod && container.running {
				return container.id
			}
		}
	}
	return ""
}

// want gives kubelet another pod.
func (n *fakeNode) want(pod *wantedPod) *wantedPod {
	n.wanted = append(n.wanted, pod)
	n.settle()
	return pod
}
