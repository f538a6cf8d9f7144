package migrate

import (
	"bytes"
	"context"
	"errors"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/criserver/criserver/cmd/criserver/internal/convert"
	"github.com/criserver/criserver/cmd/criserver/internal/migrate/node"
	"github.com/criserver/criserver/cmd/criserver/internal/migrate/node/nodetest"
	"github.com/criserver/criserver/internal/config"
)

const (
	dockerdSocket = "/var/run/cri-dockerd.sock"
	pluginSocket  = "/run/containerd/containerd.sock"
	dockerSocket  = "/var/run/docker.sock"
	ourSocket     = "/run/criserver/criserver.sock"

	kubeletUnitFile = "/usr/lib/systemd/system/kubelet.service"
	kubeletFlags    = "/var/lib/kubelet/kubeadm-flags.env"
	kubeletConfig   = "/var/lib/kubelet/config.yaml"
	containerdFile  = "/etc/containerd/config.toml"
	loginsFile      = "/etc/criserver/logins.json"

	pluginOff = `disabled_plugins = ["io.containerd.grpc.v1.cri"]`
)

// route is a kind of move.
type route struct {
	from    oldServer
	backend string
}

var (
	adopting = route{criDockerd, config.Docker}
	inPlace  = route{plugin, config.Containerd}
	routes   = []route{adopting, inPlace, {criDockerd, config.Containerd}, {plugin, config.Docker}}
)

func (r route) String() string { return string(r.from) + " to " + r.backend }

func (r route) oldSocket() string {
	if r.from == criDockerd {
		return dockerdSocket
	}
	return pluginSocket
}

var errInjected = errors.New("injected fault")

// fakeNode is a machine with systemd, kubelet and three CRI servers. Its kubelet acts after every effect, and its
// criserver has no guard, so any moment at which a pod could start twice fails the test.
type fakeNode struct {
	t *testing.T
	route
	// mu is for the CRI calls, which a move makes in parallel.
	mu    sync.Mutex
	files nodetest.Files
	out   bytes.Buffer

	// noRuntimeConfig makes the servers older than that call.
	noRuntimeConfig bool

	// docker is nil if it does not answer. environments are by program.
	docker       *convert.Docker
	environments map[string][]string
	// brokenHandler is not the default, and check has an error for it.
	brokenHandler string

	noSystemd bool
	units     map[string]*fakeUnit
	// loaded is the files at the last daemon-reload.
	loaded nodetest.Files
	// strays are processes outside the units.
	strays []node.Process

	kubeletArgs   []string
	kubeletSocket string
	pluginOn      bool
	adopts        bool
	wanted        []*wantedPod
	sandboxes     []*fakeSandbox
	lastID        int

	// findings returns check's errors, by name.
	findings func() []string
	// onEffect may fail an effect before it happens, and afterEffect once it has.
	onEffect, afterEffect func(name string) error
}

func newFakeNode(t *testing.T, r route) *fakeNode {
	n := &fakeNode{t: t, route: r, files: nodetest.Files{}, units: map[string]*fakeUnit{
		"containerd.service": {enabled: true, program: "containerd"},
		"criserver.socket":   {},
		"criserver.service":  {program: "criserver", requires: []string{"criserver.socket"}},
		"kubelet.service":    {enabled: true, program: "kubelet"},
	}}
	n.files.Set(bootIDFile, "1")
	n.files.Set(kubeletUnitFile, "[Service]\nExecStart=/usr/bin/kubelet --config="+kubeletConfig+" $KUBELET_KUBEADM_ARGS\n")
	n.files.Set(kubeletConfig, "kind: KubeletConfiguration\n")
	n.files.Set("/etc/crictl.yaml", "runtime-endpoint: unix://"+r.oldSocket()+"\n")
	n.files[containerdFile] = node.Content{Data: []byte("version = 2\n"), Mode: 0o600}
	if r.from == criDockerd {
		n.units["docker.service"], n.docker = &fakeUnit{enabled: true, program: "dockerd"}, &convert.Docker{}
		n.units["cri-docker.socket"] = &fakeUnit{enabled: true}
		n.units["cri-docker.service"] = &fakeUnit{program: "cri-dockerd", requires: []string{"cri-docker.socket"}}
		n.units["kubelet.service"].requires = []string{"cri-docker.service"}
		n.files.Set(kubeletFlags, `KUBELET_KUBEADM_ARGS="--container-runtime-endpoint=unix://`+dockerdSocket+`"`+"\n")
	}
	n.wanted = []*wantedPod{{name: "etcd", nodeNetwork: true, grace: 45}, {name: "web", grace: 600}, {name: "crashing", crashes: true}}
	n.reboot()
	return n
}

// effect is one change, or one question that can fail.
func (n *fakeNode) effect(ctx context.Context, name string, do func() error) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.onEffect != nil {
		if err := n.onEffect(name); err != nil {
			return err
		}
	}
	if ctx.Err() != nil {
		return ctx.Err()
	}
	err := do()
	n.settle()
	if err == nil && n.afterEffect != nil {
		err = n.afterEffect(name)
	}
	return err
}

// faultyFiles makes each write an effect.
type faultyFiles struct {
	nodetest.Files
	n *fakeNode
}

func (f faultyFiles) Write(path string, content *node.Content) error {
	return f.n.effect(context.Background(), "write "+path, func() error { return f.Files.Write(path, content) })
}

func (n *fakeNode) mover() *Mover {
	m := &Mover{
		Files: faultyFiles{n.files, n}, Systemd: fakeSystemd{n}, Processes: fakeSystemd{n}, Criserver: fakeCriserver{n}, Dial: n.dial,
		KubeletHealthy: func(context.Context, string) error {
			if !n.serves(n.kubeletSocket) {
				return errors.New("connection refused")
			}
			return nil
		},
		Timeout: time.Minute, Out: &n.out,
	}
	if n.route != adopting && n.route != inPlace {
		m.Backend = n.backend
	}
	return m
}

func (n *fakeNode) apply() error    { return n.mover().Apply(n.t.Context()) }
func (n *fakeNode) rollback() error { return n.mover().Rollback(n.t.Context()) }

// state is what the way back must restore.
type state struct {
	Files map[string]string
	Units map[string]unitState
}

func (n *fakeNode) state() state {
	s := state{Files: map[string]string{}, Units: map[string]unitState{}}
	for path, content := range n.files {
		if path != bootIDFile && !strings.HasPrefix(path, "/sys/") && !strings.HasPrefix(path, "/var/lib/kubelet/pods/") {
			s.Files[path] = content.Mode.String() + " " + string(content.Data)
		}
	}
	for name, unit := range n.units {
		s.Units[name] = unitState{Enabled: unit.enabled, Active: unit.active}
	}
	return s
}

func (n *fakeNode) assertRunsOn(socket string) {
	n.t.Helper()
	assert.True(n.t, n.units["kubelet.service"].active, "kubelet runs")
	assert.Equal(n.t, socket, n.kubeletSocket)
	for _, pod := range n.wanted {
		assert.Equal(n.t, !pod.crashes && !pod.finished, n.runningID(pod.name, socket) != "", "%s runs", pod.name)
	}
	for _, sandbox := range n.sandboxes {
		assert.True(n.t, sandbox.seenBy(socket), "%s is left behind on %s", sandbox.pod.name, sandbox.maker)
	}
}

func (n *fakeNode) assertMoved() {
	n.t.Helper()
	n.assertRunsOn(ourSocket)
	assert.False(n.t, n.serves(n.oldSocket()), "the old server is off")
	assert.Equal(n.t, n.route == adopting, n.pluginOn)
	assert.True(n.t, n.units["criserver.socket"].enabled && n.units["criserver.service"].enabled)
	assert.NotContains(n.t, n.files, holdFile("kubelet.service"))
	assert.Contains(n.t, n.files.Text("/etc/crictl.yaml"), ourSocket)
}

func (n *fakeNode) assertBack(before state) {
	n.t.Helper()
	n.assertRunsOn(n.oldSocket())
	assert.Equal(n.t, before, n.state())
	assert.True(n.t, n.pluginOn)
	for _, sandbox := range n.sandboxes {
		assert.False(n.t, sandbox.adopted, "criserver still claims %s", sandbox.pod.name)
		for _, container := range sandbox.containers {
			assert.Equal(n.t, n.oldSocket(), container.maker, "a container of %s", sandbox.pod.name)
		}
	}
}
