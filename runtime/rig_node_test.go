package runtime

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"maps"
	"os"
	"path"
	"slices"
	"sync"
	"syscall"

	"github.com/stretchr/testify/assert"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/backend/fake"
	"github.com/criserver/criserver/internal/cridockerd"
	"github.com/criserver/criserver/internal/crilog"
	"github.com/criserver/criserver/internal/lifecycle"
	"github.com/criserver/criserver/internal/state"
	"github.com/criserver/criserver/network"
	"github.com/criserver/criserver/proto/statev1"
)

// fakeNode is the kernel and the CNI plugins. It outlives each server.
type fakeNode struct {
	daemon *fake.Daemon

	mu    sync.Mutex
	boots int
	// mounts holds the paths of the pinned namespaces and of each /dev/shm.
	mounts map[string]bool
	// leases are the addresses in use, by pod ID. Like host-local's, they outlive a reboot.
	leases    map[string]string
	lastLease int
	// oomKills holds the containers in whose cgroup the kernel has killed for memory. parentKills counts those
	// kills for the whole node, as a parent does on cgroup v2, and removedCgroups have only that left.
	oomKills, removedCgroups map[string]bool
	parentKills              uint64
	oomScores                map[string]int64
	// oldPods are cri-dockerd's, by ID, and oldServerRuns is set until that has stopped.
	oldPods       map[string]*cridockerd.Pod
	oldServerRuns bool
}

func newFakeNode(daemon *fake.Daemon) *fakeNode {
	return &fakeNode{
		daemon: daemon, mounts: map[string]bool{}, leases: map[string]string{}, oldPods: map[string]*cridockerd.Pod{},
		oomKills: map[string]bool{}, removedCgroups: map[string]bool{}, oomScores: map[string]int64{},
	}
}

// with runs work while no step changes the node.
func (n *fakeNode) with(work func()) {
	n.mu.Lock()
	defer n.mu.Unlock()
	work()
}

func (n *fakeNode) reboot() {
	n.with(func() {
		n.boots++
		clear(n.mounts)
	})
}

// pathsOf lists the namespaces that are not the node's.
func pathsOf(paths backend.Namespaces) []string {
	return slices.DeleteFunc([]string{paths.Net, paths.IPC, paths.UTS, paths.User}, func(path string) bool { return path == "" })
}

// change is a step of the server that changes the node.
func (s *server) change(ctx context.Context, call string, change func(*fakeNode)) error {
	return s.step(ctx, call, func() error {
		s.rig.node.with(func() { change(s.rig.node) })
		return nil
	})
}

func (s *server) mount(call string, paths ...string) error {
	return s.change(context.Background(), call, func(n *fakeNode) {
		s.assertSaved("the pod", func(record *statev1.Pod) bool {
			return slices.Contains(append(pathsOf(viewPod(record).paths()), record.GetShmPath()), paths[0])
		})
		for _, path := range paths {
			n.mounts[path] = true
		}
	})
}

func (s *server) unmount(call string, paths ...string) error {
	return s.change(context.Background(), call, func(n *fakeNode) {
		maps.DeleteFunc(n.mounts, func(path string, _ bool) bool { return slices.Contains(paths, path) })
	})
}

func (n *fakeNode) system(s *server, store *state.Store) system {
	background := context.Background()
	var bootID string
	n.with(func() { bootID = fmt.Sprint("boot-", n.boots) })
	return system{
		bootID: bootID, cni: fakeCNI{s}, criDockerd: fakeCRIDockerd{s},
		pods: steppedRecords[*statev1.Pod]{s, "Pod", store.Pods}, containers: steppedRecords[*statev1.Container]{s, "Container", store.Containers},
		followLog: func(crilog.Source, string, string, string) (logFollower, error) {
			if err := s.step(background, "OpenLog", func() error { return nil }); err != nil {
				return nil, err
			}
			s.logs.Add(1)
			return fakeLog{s}, nil
		},
		createNamespaces: func(paths backend.Namespaces, _ string, _ *runtimeapi.UserNamespace) error {
			return s.mount("CreateNamespaces", pathsOf(paths)...)
		},
		pinNamespaces: func(paths backend.Namespaces, pid int) error {
			if !n.daemon.Alive(pid) {
				return os.ErrProcessDone
			}
			s.assertSaved("the pause container's ID", func(record *statev1.Pod) bool { return record.GetPausePid() == int64(pid) })
			return s.mount("PinNamespaces", pathsOf(paths)...)
		},
		pinned: func(paths backend.Namespaces) (all bool) {
			n.with(func() { all = !slices.ContainsFunc(pathsOf(paths), func(path string) bool { return !n.mounts[path] }) })
			return all
		},
		unpin: func(paths backend.Namespaces) error { return s.unmount("Unpin", pathsOf(paths)...) },
		setSysctls: func(backend.Namespaces, map[string]string) error {
			return s.change(background, "SetSysctls", func(*fakeNode) {})
		},
		mountShm:   func(path string, _, _ int, _ string) error { return s.mount("MountShm", path) },
		unmountShm: func(path string) error { return s.unmount("UnmountShm", path) },
		signal: func(ctx context.Context, pid int, id string, signal syscall.Signal) bool {
			return s.step(ctx, "SignalProcess", func() error {
				if !n.daemon.SignalProcess(pid, id, signal) {
					return os.ErrProcessDone
				}
				return nil
			}) == nil
		},
		killRuntimeExecs: func(string) error { return s.change(background, "KillRuntimeExecs", func(*fakeNode) {}) },
		setOOMScore: func(id string, _ int, score int64) error {
			return s.change(background, "SetOOMScore", func(n *fakeNode) { n.oomScores[id] = score })
		},
		primeCgroupLock: func() func() {
			s.primedStarts.Add(1)
			s.primings.Add(1)
			return sync.OnceFunc(func() { s.primings.Add(-1) })
		},
		prepareOOMWatch: func(backend.Cgroup) (killsBefore uint64) {
			n.with(func() { killsBefore = n.parentKills })
			return killsBefore
		},
		watchOOM: func(group backend.Cgroup, killsBefore *uint64) oomWatch {
			s.oomWatches.Add(1)
			w := &fakeOOMWatch{server: s, id: path.Base(group.Path)}
			n.with(func() { w.killsBefore = *cmp.Or(killsBefore, &n.parentKills) })
			w.Refresh()
			return w
		},
	}
}

// steppedRecords are the real records, and each change to them is a step.
type steppedRecords[R lifecycle.Record] struct {
	server  *server
	kind    string
	records lifecycle.Records[R]
}

func (r steppedRecords[R]) Save(record R) error {
	return r.server.step(context.Background(), "Save"+r.kind, func() error { return r.records.Save(record) })
}

func (r steppedRecords[R]) Delete(key string) error {
	return r.server.step(context.Background(), "Delete"+r.kind, func() error { return r.records.Delete(key) })
}

type fakeCNI struct{ server *server }

func (fakeCNI) Ready() error { return nil }

func (fakeCNI) Plan(podID, netNS string, _ *runtimeapi.PodSandboxConfig, _ []string, _ string) (*network.Attachment, error) {
	return &network.Attachment{Config: []byte("{}"), PodID: podID, NetNS: netNS, Interface: "eth0"}, nil
}

func (c fakeCNI) Add(ctx context.Context, attachment *network.Attachment) ([]string, error) {
	var ip string
	err := c.server.change(ctx, "CNIAdd", func(n *fakeNode) {
		c.server.assertSaved("the attachment", func(record *statev1.Pod) bool {
			return record.GetId() == attachment.PodID && record.GetAttachment() != nil
		})
		assert.True(c.server.rig.t, n.mounts[attachment.NetNS], "ADD needs the namespace")
		n.lastLease++
		ip = fmt.Sprintf("10.0.%d.%d", n.lastLease/256, n.lastLease%256)
		n.leases[attachment.PodID] = ip
	})
	return []string{ip}, err
}

func (c fakeCNI) Del(ctx context.Context, attachment *network.Attachment) error {
	return c.DelCached(ctx, attachment.PodID)
}

func (c fakeCNI) DelCached(ctx context.Context, podID string) error {
	return c.server.change(ctx, "CNIDel", func(n *fakeNode) {
		for id, container := range n.daemon.Containers() {
			inPod := container.Labels[backend.LabelPodID] == podID
			assert.False(c.server.rig.t, inPod && container.State.Phase == backend.Running, "the address is freed while container %s uses it", id)
		}
		delete(n.leases, podID)
	})
}

// GC does nothing, like a plugin from before CNI 1.1, so that it hides no leak.
func (fakeCNI) GC(context.Context, func() []string) error { return nil }

type fakeLog struct{ server *server }

func (fakeLog) Reopen() error                                          { return nil }
func (fakeLog) Tap(context.Context, io.Writer, io.Writer) <-chan error { return nil }
func (l fakeLog) Close()                                               { l.server.logs.Add(-1) }

func (l fakeLog) Finish(ctx context.Context) error {
	err := l.server.step(ctx, "FinishLog", func() error { return nil })
	if err == nil {
		l.Close()
	}
	return err
}

// killForMemory counts an OOM kill in a container. Ending a process is left to the test.
func (n *fakeNode) killForMemory(id string) {
	n.with(func() { n.oomKills[id], n.parentKills = true, n.parentKills+1 })
}

func (n *fakeNode) removeCgroup(id string) { n.with(func() { n.removedCgroups[id] = true }) }

// fakeOOMWatch weighs its evidence as host.OOMWatch does on cgroup v2.
type fakeOOMWatch struct {
	server      *server
	id          string
	killsBefore uint64
	counted     bool
}

func (w *fakeOOMWatch) Refresh() {
	n := w.server.rig.node
	n.with(func() { w.counted = w.counted || n.oomKills[w.id] && !n.removedCgroups[w.id] })
}

func (w *fakeOOMWatch) Close() { w.server.oomWatches.Add(-1) }

func (w *fakeOOMWatch) End(unexplainedKill bool) (killed bool) {
	w.Refresh()
	w.Close()
	n := w.server.rig.node
	n.with(func() {
		killed = w.counted || unexplainedKill && n.removedCgroups[w.id] && n.parentKills > w.killsBefore
	})
	return killed
}
