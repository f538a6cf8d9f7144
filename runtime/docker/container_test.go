package docker

import (
	"strings"
	"testing"

	"github.com/docker/docker/api/types/container"
	"github.com/docker/docker/api/types/mount"
	"github.com/docker/docker/api/types/system"
	"github.com/moby/sys/user"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/spec"
	"github.com/criserver/criserver/internal/spec/validate"
)

func testContainer(t *testing.T) *backend.Container {
	t.Helper()
	return &backend.Container{
		Process: backend.Process{
			Ref:       backend.Ref{Key: strings.Repeat("c", 64), Dir: t.TempDir()},
			Pod:       &backend.Pod{Key: strings.Repeat("d", 64), PauseID: "pause", Handler: backend.Handler{Runtime: backend.HandlerRuntime{Type: "runc"}}, Config: &runtimeapi.PodSandboxConfig{}},
			Image:     &backend.Image{ID: "sha256:1"},
			Args:      []string{"true"},
			User:      &runtimeapi.LinuxContainerUser{SupplementalGroups: []int64{0}},
			Resources: &runtimeapi.LinuxContainerResources{},
		},
		Config:  &runtimeapi.ContainerConfig{},
		PIDMode: runtimeapi.NamespaceMode_CONTAINER,
	}
}

func TestWhatDockerCannotDoIsRefusedByName(t *testing.T) {
	withMount := func(m *runtimeapi.Mount) func(*backend.Container) {
		return func(c *backend.Container) { c.Mounts = []*runtimeapi.Mount{m} }
	}
	for field, ask := range map[string]func(*backend.Container){
		"the image's ENV":           func(c *backend.Container) { c.Image.Config.Env = []string{"=secret"} },
		"add_ambient_capabilities":  func(c *backend.Container) { c.Security.Ambient = []string{"CAP_NET_RAW"} },
		"add_capabilities: CAP_BPF": func(c *backend.Container) { c.Security.Capabilities = []string{"CAP_BPF"} },
		"selinux_options": func(c *backend.Container) {
			c.Security.ProcessLabel = "u:r:spc_t:s0"
			c.Config.Linux = &runtimeapi.LinuxContainerConfig{SecurityContext: &runtimeapi.LinuxContainerSecurityContext{
				SelinuxOptions: &runtimeapi.SELinuxOption{Type: "spc_t"},
			}}
		},
		"mount_options": withMount(&runtimeapi.Mount{HostPath: "/", MountOptions: []string{"size=1m"}}),
		"Docker 28":     withMount(&runtimeapi.Mount{Image: &runtimeapi.ImageSpec{Image: "sha256:2"}}),
	} {
		t.Run(field, func(t *testing.T) {
			b, _ := connectFake(t, "1.41")
			c := testContainer(t)
			ask(c)
			_, err := b.Create(t.Context(), c)
			require.ErrorIs(t, err, errclass.Unsupported)
			require.ErrorContains(t, err, field)
			assert.NotContains(t, err.Error(), "secret")
		})
	}
}

// The core refuses userns_options, uidMappings and recursive_read_only by these facts.
func TestAnOldDockerAdvertisesNoFeatureThatItLacks(t *testing.T) {
	b, _ := connectFake(t, "1.41")
	facts, err := b.Connect(t.Context())
	require.NoError(t, err)
	assert.Equal(t, []backend.Handler{
		{Name: "", Resolved: "runc", Runtime: backend.HandlerRuntime{Binary: "runc"}},
		{Name: "runc", Resolved: "runc", Runtime: backend.HandlerRuntime{Type: "runc", Binary: "runc"}},
	}, facts.Handlers)
}

func TestNamesSuitDockerAndKeepTheirParts(t *testing.T) {
	pod := &runtimeapi.PodSandboxMetadata{Name: "web_0/é", Namespace: "kube-system", Uid: "1.2"}
	assert.Equal(t, "k8s_side-car_web-0--_kube-system_1.2_3", containerName("side car", pod, 3))
}

func TestBindPropagation(t *testing.T) {
	d := &daemon{version: "1.44", info: system.Info{DockerRootDir: "/var/lib/docker"}}
	for source, want := range map[string]mount.Propagation{
		"/srv":                    mount.PropagationRPrivate,
		"/var/lib/kubelet":        mount.PropagationRPrivate,
		"/":                       "",
		"/var/lib":                "",
		"/var/lib/docker/volumes": "",
		"/var/lib/docker-backup":  "",
	} {
		assert.Equal(t, want, d.bindMount(&runtimeapi.Mount{HostPath: source}).BindOptions.Propagation, source)
	}
}

func TestSELinuxLabelIsSpeltOut(t *testing.T) {
	d := &daemon{info: system.Info{SecurityOptions: []string{"name=selinux"}}}
	options, err := d.selinuxOptions("system_u:system_r:container_t:s0:c1,c2", nil)
	require.NoError(t, err)
	assert.Equal(t, []string{"label=user:system_u", "label=role:system_r", "label=type:container_t", "label=level:s0:c1,c2"}, options)
}

func TestDefaultSeccompHoldsOnAnUnconfinedDaemon(t *testing.T) {
	d := &daemon{info: system.Info{SecurityOptions: []string{"name=seccomp,profile=unconfined"}}}
	options, err := d.seccompOptions(backend.Profile{Type: runtimeapi.SecurityProfile_RuntimeDefault})
	require.NoError(t, err)
	assert.Equal(t, []string{"seccomp=builtin"}, options)
}

func TestUserIsLeftToDockerOnlyWhereItWouldChooseTheSame(t *testing.T) {
	b, c := new(Backend), testContainer(t)
	asked := func() []string {
		request := &container.CreateRequest{Config: &container.Config{}, HostConfig: &container.HostConfig{}}
		setUser(request, c.User)
		b.omitDefaultUser(request, c)
		return append([]string{request.User}, request.HostConfig.GroupAdd...)
	}
	assert.Equal(t, []string{"0:0"}, asked(), "the image's accounts are unknown")
	b.images.edit(c.Image.ID, func(entry *imageEntry) { entry.root = &user.ExecUser{Sgids: []int{10}} })
	assert.Equal(t, []string{"0:0"}, asked(), "Docker would add group 10")
	c.User.SupplementalGroups = []int64{0, 10, 20}
	assert.Equal(t, []string{"", "20"}, asked())
	c.Image.Config.User = "nobody"
	assert.Equal(t, []string{"0:0", "10", "20"}, asked(), "Docker would use the image's user")
}

// fitted is what the core hands to a backend on a node that accounts for swap.
func fitted(t *testing.T, memory, swap int64) *runtimeapi.LinuxContainerResources {
	t.Helper()
	resources, err := spec.Limits{Swap: true}.Fit(&runtimeapi.LinuxContainerResources{MemoryLimitInBytes: memory, MemorySwapLimitInBytes: swap})
	require.NoError(t, err)
	return resources
}

func TestSwapIsOffUnlessAskedFor(t *testing.T) {
	assert.EqualValues(t, 64<<20, engineResources(fitted(t, 64<<20, 0)).MemorySwap)
}

func TestASmallMemoryLimitKeepsItsSwapAllowance(t *testing.T) {
	for swap, want := range map[int64]int64{0: minMemory, 4 << 20: minMemory, 5 << 20: minMemory + 1<<20, unlimited: unlimited} {
		resources := engineResources(fitted(t, 4<<20, swap))
		assert.Equal(t, []int64{minMemory, want}, []int64{resources.Memory, resources.MemorySwap}, swap)
	}
}

func TestCgroupKeysCannotLeaveTheCgroup(t *testing.T) {
	for _, key := range []string{"../memory.max", "memory.max/..", "..", "memory"} {
		err := validate.Resources("resources", &runtimeapi.LinuxContainerResources{Unified: map[string]string{key: "1"}})
		assert.ErrorIs(t, err, errclass.Invalid, key)
	}
}

func TestCgroupPathUnderEachDriver(t *testing.T) {
	assert.Equal(t, "/kubepods/pod1/id", containerInfo{CgroupParent: "/kubepods/pod1"}.onHost("id").Cgroup.Path)
	assert.Equal(t, "/kubepods.slice/kubepods-pod1.slice/docker-id.scope", containerInfo{CgroupParent: "kubepods-pod1.slice", Systemd: true}.onHost("id").Cgroup.Path)
	assert.Empty(t, containerInfo{CgroupParent: "/kubepods/pod1"}.onHost("").Cgroup.Path)
}

func TestStateHasNoTimeThatHasNotCome(t *testing.T) {
	const never = "0001-01-01T00:00:00Z"
	failed := translateState(&container.State{StartedAt: never, FinishedAt: never, ExitCode: 128, Error: "no such file"})
	assert.Equal(t, backend.State{Phase: backend.Created, Message: "no such file"}, failed)

	quick := translateState(&container.State{StartedAt: "2026-01-01T00:00:02Z", FinishedAt: "2026-01-01T00:00:01Z", ExitCode: 3})
	assert.Equal(t, backend.Exited, quick.Phase)
	assert.False(t, quick.FinishedAt.Before(quick.StartedAt))
}
