package testbed

import (
	"crypto/rand"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// PodOption changes a pod's configuration. Linux, its SecurityContext and NamespaceOptions, Labels
// and Annotations are never nil.
type PodOption = func(*runtimeapi.PodSandboxConfig)

// HostNetwork puts the pod on the node's network.
func HostNetwork(config *runtimeapi.PodSandboxConfig) {
	config.Hostname = ""
	config.Linux.SecurityContext.NamespaceOptions.Network = runtimeapi.NamespaceMode_NODE
}

// PodPID chooses the PID namespace of the pod's containers.
func PodPID(mode runtimeapi.NamespaceMode) PodOption {
	return func(config *runtimeapi.PodSandboxConfig) { config.Linux.SecurityContext.NamespaceOptions.Pid = mode }
}

// Pod is a sandbox that is removed, with its containers, when the test ends.
type Pod struct {
	ID     string
	Config *runtimeapi.PodSandboxConfig

	client     *Client
	containers atomic.Int32
}

// PodConfig returns what kubelet would send for a new pod with a unique name.
func (c *Client) PodConfig(options ...PodOption) *runtimeapi.PodSandboxConfig {
	const namespace = "default"
	uid := strings.ToLower(rand.Text())
	name := "pod-" + uid[:8]
	config := &runtimeapi.PodSandboxConfig{
		Metadata:     &runtimeapi.PodSandboxMetadata{Name: name, Namespace: namespace, Uid: uid},
		Hostname:     name,
		LogDirectory: filepath.Join(logDir, "pods", namespace+"_"+name+"_"+uid),
		DnsConfig:    &runtimeapi.DNSConfig{Servers: []string{"127.0.0.1"}},
		Labels: map[string]string{
			"io.kubernetes.pod.name":      name,
			"io.kubernetes.pod.namespace": namespace,
			"io.kubernetes.pod.uid":       uid,
		},
		Annotations: map[string]string{"kubernetes.io/config.source": "api"},
		Linux: &runtimeapi.LinuxPodSandboxConfig{
			CgroupParent: podCgroup(uid),
			SecurityContext: &runtimeapi.LinuxSandboxSecurityContext{
				NamespaceOptions: &runtimeapi.NamespaceOption{Pid: runtimeapi.NamespaceMode_CONTAINER},
				Seccomp:          &runtimeapi.SecurityProfile{ProfileType: runtimeapi.SecurityProfile_RuntimeDefault},
			},
		},
	}
	// kubelet owns the pod's log directory and cgroup, so here the test does.
	logs := config.LogDirectory
	require.NoError(c.t, os.MkdirAll(logs, 0o755))
	c.t.Cleanup(func() {
		assert.NoError(c.t, os.RemoveAll(logs))
		for _, pattern := range []string{"", "*"} {
			dirs, _ := filepath.Glob(filepath.Join(cgroupRoot, pattern, podCgroup(uid)))
			for _, dir := range dirs {
				_ = os.Remove(dir)
			}
		}
	})
	for _, option := range options {
		option(config)
	}
	return config
}

// SystemdCgroups reports whether the node's cgroup driver is systemd.
func SystemdCgroups() bool {
	_, err := os.Stat("/run/systemd/system")
	return err == nil
}

func podCgroup(uid string) string {
	if SystemdCgroups() {
		return "/kubepods.slice/kubepods-pod" + uid + ".slice"
	}
	return "/kubepods/pod" + uid
}

// RunPod runs a pod made by [Client.PodConfig].
func (c *Client) RunPod(options ...PodOption) *Pod {
	c.t.Helper()
	pod, err := c.TryRunPod(c.PodConfig(options...), "")
	require.NoError(c.t, err, "RunPodSandbox")
	return pod
}

// TryRunPod runs a pod with a runtime handler ("" is the default one), and returns the server's error.
func (c *Client) TryRunPod(config *runtimeapi.PodSandboxConfig, handler string) (*Pod, error) {
	response, err := call(c.Runtime.RunPodSandbox, &runtimeapi.RunPodSandboxRequest{Config: config, RuntimeHandler: handler})
	if err != nil {
		return nil, err
	}
	return c.AdoptPod(response.GetPodSandboxId(), config), nil
}

// AdoptPod takes charge of a pod that the test ran through the raw client.
func (c *Client) AdoptPod(id string, config *runtimeapi.PodSandboxConfig) *Pod {
	c.t.Cleanup(func() {
		assert.NoError(c.t, callWhenAvailable(c.Runtime.StopPodSandbox, &runtimeapi.StopPodSandboxRequest{PodSandboxId: id}), "stop pod %s", id)
		assert.NoError(c.t, callWhenAvailable(c.Runtime.RemovePodSandbox, &runtimeapi.RemovePodSandboxRequest{PodSandboxId: id}), "remove pod %s", id)
	})
	return &Pod{ID: id, Config: config, client: c}
}

// Status calls PodSandboxStatus.
func (p *Pod) Status() *runtimeapi.PodSandboxStatus {
	p.client.t.Helper()
	return mustCall(p.client.t, p.client.Runtime.PodSandboxStatus, &runtimeapi.PodSandboxStatusRequest{PodSandboxId: p.ID}).GetStatus()
}

// IP is the pod's first address.
func (p *Pod) IP() string {
	p.client.t.Helper()
	return p.Status().GetNetwork().GetIp()
}

// Stop calls StopPodSandbox.
func (p *Pod) Stop() {
	p.client.t.Helper()
	mustCall(p.client.t, p.client.Runtime.StopPodSandbox, &runtimeapi.StopPodSandboxRequest{PodSandboxId: p.ID})
}

// Remove calls RemovePodSandbox.
func (p *Pod) Remove() {
	p.client.t.Helper()
	mustCall(p.client.t, p.client.Runtime.RemovePodSandbox, &runtimeapi.RemovePodSandboxRequest{PodSandboxId: p.ID})
}
