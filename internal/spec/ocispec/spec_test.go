package ocispec

import (
	"os"
	"path/filepath"
	"testing"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
)

func request() *backend.Container {
	unconfined := backend.Profile{Type: runtimeapi.SecurityProfile_Unconfined}
	return &backend.Container{
		Process: backend.Process{
			Ref:      backend.Ref{Key: "abc"},
			Pod:      &backend.Pod{ID: "pod", CgroupDriver: backend.Cgroupfs, Namespaces: backend.Namespaces{Net: "/pins/net", UTS: "/pins/uts"}},
			Image:    &backend.Image{ID: "sha256:1"},
			Args:     []string{"sh"},
			Security: backend.Security{Seccomp: unconfined, AppArmor: unconfined},
		},
		Config:  &runtimeapi.ContainerConfig{Linux: &runtimeapi.LinuxContainerConfig{SecurityContext: &runtimeapi.LinuxContainerSecurityContext{}}},
		PIDMode: runtimeapi.NamespaceMode_CONTAINER,
	}
}

func build(t *testing.T, node Node, container *backend.Container, mounts ...*runtimeapi.Mount) *specs.Spec {
	t.Helper()
	node.Namespace = "k8s.io"
	spec, err := node.Container(t.Context(), container, mounts)
	require.NoError(t, err)
	return spec
}

func TestCgroupsPath(t *testing.T) {
	for _, test := range []struct{ driver, parent, want string }{
		{backend.Cgroupfs, "/kubepods/pod1", "/kubepods/pod1/abc"},
		{backend.Cgroupfs, "", "/k8s.io/abc"},
		{backend.Systemd, "kubepods-pod1.slice", "kubepods-pod1.slice:cri-containerd:abc"},
		{backend.Systemd, "/kubepods.slice/kubepods-pod1.slice", "kubepods-pod1.slice:cri-containerd:abc"},
		{backend.Systemd, "", "system.slice:cri-containerd:abc"},
	} {
		container := request()
		container.Pod.CgroupDriver, container.Pod.CgroupParent = test.driver, test.parent
		assert.Equal(t, test.want, build(t, Node{}, container).Linux.CgroupsPath)
	}
}

func TestOnlyUnprivilegedContainersOnV2GetACgroupNamespace(t *testing.T) {
	own := specs.LinuxNamespace{Type: specs.CgroupNamespace}
	container := request()
	assert.Contains(t, build(t, Node{Unified: true}, container).Linux.Namespaces, own)
	assert.NotContains(t, build(t, Node{}, container).Linux.Namespaces, own)
	container.Config.Linux.SecurityContext.Privileged = true
	assert.NotContains(t, build(t, Node{Unified: true}, container).Linux.Namespaces, own)
}

func TestMounts(t *testing.T) {
	spec := build(t, Node{}, request(),
		&runtimeapi.Mount{ContainerPath: "/a/b", HostPath: "/x", Readonly: true, RecursiveReadOnly: true, MountOptions: []string{"noexec"}},
		&runtimeapi.Mount{ContainerPath: "/a", HostPath: "/y", Propagation: runtimeapi.MountPropagation_PROPAGATION_BIDIRECTIONAL},
		&runtimeapi.Mount{ContainerPath: "/dev/", HostPath: "/dev", Propagation: runtimeapi.MountPropagation_PROPAGATION_HOST_TO_CONTAINER},
	)
	var destinations []string
	for _, mount := range spec.Mounts {
		destinations = append(destinations, mount.Destination)
	}
	assert.Equal(t, []string{"/proc", "/sys", "/sys/fs/cgroup", "/a", "/dev/", "/a/b"}, destinations)
	assert.Equal(t, []string{"rbind", "rprivate", "ro", "rro", "noexec"}, spec.Mounts[5].Options)
	assert.Equal(t, "rshared", spec.Linux.RootfsPropagation)
}

func TestAmbientCapabilitiesAreInheritableAndNoOthers(t *testing.T) {
	container := request()
	container.Security.Capabilities, container.Security.Ambient = []string{"CAP_KILL", "CAP_NET_RAW"}, []string{"CAP_NET_RAW"}
	capabilities := build(t, Node{}, container).Process.Capabilities
	assert.Equal(t, []string{"CAP_NET_RAW"}, capabilities.Ambient)
	assert.Equal(t, []string{"CAP_NET_RAW"}, capabilities.Inheritable)
}

func TestSeccompProfileThatWouldFilterNothingIsRefused(t *testing.T) {
	for _, text := range []string{"", "{}", "null", "not JSON"} {
		container := request()
		container.Security.Seccomp = backend.Profile{Type: runtimeapi.SecurityProfile_Localhost, Localhost: text}
		_, err := Node{Namespace: "k8s.io"}.Container(t.Context(), container, nil)
		assert.ErrorIs(t, err, errclass.Invalid, text)
	}
}

func TestUpdateLiftsLimitsThatAreGone(t *testing.T) {
	var resources specs.LinuxResources
	SetResources(&resources, &runtimeapi.LinuxContainerResources{})
	assert.Equal(t, specs.LinuxResources{CPU: &specs.LinuxCPU{}, Memory: &specs.LinuxMemory{}}, resources)

	SetResources(&resources, &runtimeapi.LinuxContainerResources{CpuQuota: 5000, MemoryLimitInBytes: 1 << 20, MemorySwapLimitInBytes: 1 << 20})
	assert.Equal(t, []int64{5000, 1 << 20, 1 << 20}, []int64{*resources.CPU.Quota, *resources.Memory.Limit, *resources.Memory.Swap})

	SetResources(&resources, &runtimeapi.LinuxContainerResources{})
	assert.Equal(t, []int64{-1, -1, -1}, []int64{*resources.CPU.Quota, *resources.Memory.Limit, *resources.Memory.Swap})
}

func TestCDISpecsAreReadForEachContainer(t *testing.T) {
	node := Node{Namespace: "k8s.io", CDISpecDirs: []string{t.TempDir()}}
	container := request()
	container.Config.CDIDevices = []*runtimeapi.CDIDevice{{Name: "vendor.test/card=0"}}
	container.Config.Annotations = map[string]string{"cdi.k8s.io/plugin": "vendor.test/card=0,vendor.test/card=1"}
	_, err := node.Container(t.Context(), container, nil)
	require.ErrorIs(t, err, errclass.Invalid)
	require.ErrorContains(t, err, "vendor.test/card=0")

	require.NoError(t, os.WriteFile(filepath.Join(node.CDISpecDirs[0], "card.json"), []byte(`{"cdiVersion": "0.5.0", "kind": "vendor.test/card", "devices": [
		{"name": "0", "containerEdits": {"env": ["FIRST=1"]}}, {"name": "1", "containerEdits": {"env": ["SECOND=1"]}}]}`), 0o600))
	assert.Equal(t, []string{"FIRST=1", "SECOND=1"}, build(t, node, container).Process.Env)
}

func TestOnlyASandboxedPauseIsToldHostnameAndSysctls(t *testing.T) {
	pause := &backend.Pause{Process: request().Process, Sysctls: map[string]string{"net.core.somaxconn": "9"}}
	pause.Pod.Hostname = "web"
	pause.Pod.Config = &runtimeapi.PodSandboxConfig{Linux: &runtimeapi.LinuxPodSandboxConfig{
		Resources: &runtimeapi.LinuxContainerResources{MemoryLimitInBytes: 5},
	}}
	plain, err := Node{Namespace: "k8s.io"}.Pause(t.Context(), pause, false)
	require.NoError(t, err)
	assert.Empty(t, plain.Hostname)
	assert.Empty(t, plain.Linux.Sysctl)

	sandboxed, err := Node{Namespace: "k8s.io"}.Pause(t.Context(), pause, true)
	require.NoError(t, err)
	assert.Equal(t, "web", sandboxed.Hostname)
	assert.Equal(t, "9", sandboxed.Linux.Sysctl["net.core.somaxconn"])
	assert.Subset(t, sandboxed.Annotations, map[string]string{
		"io.kubernetes.cri.container-type": "sandbox", "io.kubernetes.cri.sandbox-id": "pod", "io.kubernetes.cri.sandbox-memory": "5",
	})
}
