package ocispec

import (
	"encoding/json"
	"slices"
	"testing"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
)

func requestOn(t *testing.T, base string) *backend.Container {
	t.Helper()
	container := request()
	require.NoError(t, json.Unmarshal([]byte(base), &container.Pod.Handler.Settings.BaseSpec))
	return container
}

func TestAnEmptyBaseSpecGivesTheUsualOne(t *testing.T) {
	assert.Equal(t, build(t, Node{}, request()), build(t, Node{}, requestOn(t, "{}")))
}

func TestTheRequestBeatsTheBaseSpecAndLeavesItAlone(t *testing.T) {
	const base = `{
		"hostname": "base", "root": {"path": "/elsewhere", "readonly": true}, "annotations": {"a": "base", "b": "base"},
		"process": {"terminal": true, "cwd": "/base", "args": ["base"], "env": ["A=base", "B=base"], "user": {"uid": 5, "gid": 5, "umask": 63}},
		"mounts": [{"destination": "/proc"}, {"destination": "/data/"}, {"destination": "/run"}, {"destination": "/sys/fs/cgroup"}],
		"linux": {
			"namespaces": [{"type": "network"}, {"type": "ipc"}, {"type": "cgroup"}], "sysctl": {"kernel.shmmni": "9"},
			"resources": {"memory": {"limit": 1, "swappiness": 2}, "cpu": {"cpus": "0"}, "unified": {"a": "base", "b": "base"}}
		}}`
	container := requestOn(t, base)
	container.Env, container.Annotations = []string{"B=asked"}, map[string]string{"b": "asked", AnnotationSandboxID: "another"}
	container.Resources = &runtimeapi.LinuxContainerResources{MemoryLimitInBytes: 9, Unified: map[string]string{"b": "asked"}}
	spec := build(t, Node{Unified: true}, container, &runtimeapi.Mount{ContainerPath: "/data", HostPath: "/asked"})

	assert.Empty(t, spec.Hostname)
	assert.Equal(t, &specs.Root{Path: "rootfs", Readonly: true}, spec.Root)
	assert.Subset(t, spec.Annotations, map[string]string{"a": "base", "b": "asked", AnnotationSandboxID: "pod"})
	assert.False(t, spec.Process.Terminal)
	assert.Equal(t, []string{"/base", "sh", "A=base", "B=asked"}, slices.Concat([]string{spec.Process.Cwd}, spec.Process.Args, spec.Process.Env))
	assert.Equal(t, specs.User{Umask: new(uint32(63))}, spec.Process.User)
	var mounts []string
	for _, mount := range spec.Mounts {
		mounts = append(mounts, mount.Source+":"+mount.Destination)
	}
	assert.Equal(t, []string{":/proc", "cgroup:/sys/fs/cgroup", "/asked:/data"}, mounts)
	assert.Equal(t, build(t, Node{Unified: true}, request()).Linux.Namespaces, spec.Linux.Namespaces)
	assert.Equal(t, "9", spec.Linux.Sysctl["kernel.shmmni"])
	assert.Equal(t, &specs.LinuxResources{
		Devices: []specs.LinuxDeviceCgroup{{Access: "rwm"}},
		Memory:  &specs.LinuxMemory{Limit: new(int64(9)), Swappiness: new(uint64(2))}, CPU: &specs.LinuxCPU{Cpus: "0"},
		Unified: map[string]string{"a": "base", "b": "asked"},
	}, spec.Linux.Resources)
	assert.Equal(t, requestOn(t, base).Pod.Handler.Settings.BaseSpec, container.Pod.Handler.Settings.BaseSpec)
}

func TestCgroupWritable(t *testing.T) {
	for writable, want := range map[bool]string{false: "ro", true: "rw"} {
		container := request()
		container.Pod.Handler.Settings.CgroupWritable = writable
		mounts := build(t, Node{Unified: true}, container).Mounts
		assert.Contains(t, mounts[slices.IndexFunc(mounts, func(m specs.Mount) bool { return m.Type == "cgroup" })].Options, want)
	}
}
