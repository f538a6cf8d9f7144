package migrate

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/cmd/criserver/internal/migrate/node"
	"github.com/criserver/criserver/internal/config"
)

func (n *fakeNode) show() string {
	n.out.Reset()
	changes := n.changes()
	require.NoError(n.t, n.mover().Show(n.t.Context()))
	assert.Empty(n.t, *changes)
	return n.out.String()
}

// assertRefused returns the plan.
func (n *fakeNode) assertRefused(reason string) string {
	changes := n.changes()
	assert.ErrorContains(n.t, n.apply(), "--apply cannot move this node, and has changed nothing: "+reason)
	assert.Empty(n.t, *changes)
	return n.show()
}

func assertInOrder(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		_, rest, found := strings.Cut(text, part)
		require.True(t, found, "%q is not in the rest:\n%s", part, text)
		text = rest
	}
}

func TestThePlanFromThePlugin(t *testing.T) {
	on(t, []route{inPlace}, func(t *testing.T, n *fakeNode) {
		plan := n.show()
		assertInOrder(t, plan,
			"From: containerd's CRI plugin", "(from kubelet's default)", "To:   criserver on containerd",
			config.DefaultFile+":\n    backend: containerd\n", loginsFile+" holds secrets",
			"enable_criu = true: there are no checkpoints", "Agents need the new socket.",
			"default/crashing: removed", "default/etcd: stopped, with up to 45s to exit", "preStop hooks do not run",
			"Kubespray", "pods would then run twice",
			"Turn the CRI plugin off in "+containerdFile, "Set the endpoint in /etc/crictl.yaml and "+kubeletConfig, "add --apply")
		assert.NotContains(t, plan, "hunter2")

		require.NoError(t, n.apply())
		assert.NotContains(t, n.out.String(), "hunter2")
		assert.Contains(t, n.show(), "This node was moved from containerd's CRI plugin")
		delete(n.files, journalFile)
		assert.Contains(t, n.show(), "kubelet already uses criserver")
	})
}

func TestThePlanFromCRIDockerd(t *testing.T) {
	on(t, []route{adopting}, func(t *testing.T, n *fakeNode) {
		plan := n.show()
		assertInOrder(t, plan,
			"From: cri-dockerd", "(from --container-runtime-endpoint)", "adopt-pods: true", "default/etcd: adopted, with no restart",
			"kubelet.service has Requires=cri-docker.service", kubeadmAnnotation+"=unix://"+ourSocket,
			"Stop and disable cri-docker.socket and cri-docker.service")
		assert.NotContains(t, plan, "preStop")
	})
}

func TestThePlanKeepsWhatCRIDockerdHasWithoutAFlag(t *testing.T) {
	on(t, []route{{criDockerd, config.Containerd}}, func(t *testing.T, n *fakeNode) {
		plan := n.show()
		assert.Contains(t, plan, "pod-infra-container-image: old.example/pause:1")
		assert.Contains(t, plan, "cgroup-driver: cgroupfs")
		assert.Contains(t, plan, `selinux: "off"`)

		n.noRuntimeConfig, n.docker = true, nil
		plan = n.show()
		assert.Contains(t, plan, "Docker could not be asked")
		assert.NotContains(t, plan, "cgroup-driver:")
		assert.Contains(t, plan, "a kubelet older than 1.31 needs the same cgroupDriver")
	})
}

func TestANodeWithoutSystemdGetsCommands(t *testing.T) {
	on(t, []route{inPlace}, func(t *testing.T, n *fakeNode) {
		n.noSystemd = true
		assertInOrder(t, n.assertRefused("systemd does not manage it"),
			fmt.Sprintf("kill %d\n", n.units["kubelet.service"].pid), "stop --timeout 600\n", "rmp --all --force\n",
			"Turn the CRI plugin off in "+containerdFile, "insert as line 1: "+pluginOff+"\n", "Restart containerd",
			"criserver check\n", "setsid -f criserver", "Give kubelet --container-runtime-endpoint=unix://"+ourSocket)
	})
	on(t, []route{adopting}, func(t *testing.T, n *fakeNode) {
		n.noSystemd = true
		plan := n.assertRefused("systemd does not manage it")
		assert.Contains(t, plan, fmt.Sprintf("kill %d\n", n.units["cri-docker.service"].pid))
		assert.NotContains(t, plan, "rmp", "the pods are adopted")
	})
}

func TestK3sGetsCommands(t *testing.T) {
	on(t, []route{inPlace}, func(t *testing.T, n *fakeNode) {
		n.stop("kubelet.service")
		n.strays = []node.Process{{PID: 7, Args: []string{"/usr/local/bin/k3s server"}, Service: "k3s.service"}}
		assertInOrder(t, n.assertRefused("kubelet is not a process of its own"),
			"systemctl disable --now k3s.service", "rmp --all", "systemctl restart containerd.service",
			"Give k3s.service --container-runtime-endpoint=", "systemctl enable --now k3s.service")
	})
}

func TestObstacles(t *testing.T) {
	for reason, spoil := range map[string]func(*fakeNode){
		"kubelet does not run":                  func(n *fakeNode) { n.stop("kubelet.service") },
		"criserver.socket is missing or masked": func(n *fakeNode) { delete(n.units, "criserver.socket") },
		"kubelet.service has BindsTo=":          func(n *fakeNode) { n.units["kubelet.service"].needs = []string{"cri-docker.service"} },
		"kubelet has --container-runtime-endp":  func(n *fakeNode) { delete(n.files, kubeletFlags) },
		"containerd is not at":                  func(n *fakeNode) { n.stop("containerd.service") },
		"kubelet has a separate image service":  func(n *fakeNode) { n.files.Set(kubeletConfig, "imageServiceEndpoint: unix:///run/soci.sock") },
		"criserver already has pods": func(n *fakeNode) {
			assert.NoError(t, n.start("criserver.service"))
			n.sandboxes = append(n.sandboxes, &fakeSandbox{id: "theirs", maker: ourSocket, pod: &wantedPod{name: "theirs"}})
		},
	} {
		on(t, []route{{criDockerd, config.Containerd}}, func(_ *testing.T, n *fakeNode) {
			spoil(n)
			n.assertRefused(reason)
		})
	}
}

func TestNoServerIsFound(t *testing.T) {
	on(t, []route{inPlace}, func(t *testing.T, n *fakeNode) {
		n.stop("containerd.service")
		assert.ErrorContains(t, n.apply(), "kubelet's CRI server does not answer at unix://"+pluginSocket)
		n.stop("kubelet.service")
		assert.ErrorContains(t, n.apply(), "name it with --containerd-config")

		assert.ErrorContains(t, n.mover().ShowSettings(t.Context(), "/absent.toml"), "/absent.toml does not exist")
		require.NoError(t, n.mover().ShowSettings(t.Context(), containerdFile))
		assertInOrder(t, n.out.String(), "backend: containerd", "Not carried over", "What will differ")
	})
}
