package testbed

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// ContainerOption changes a container's configuration. Linux, its Resources, SecurityContext and
// NamespaceOptions, Labels and Annotations are never nil.
type ContainerOption = func(*runtimeapi.ContainerConfig)

// Command sets the command. With no words, the image's own runs.
func Command(command ...string) ContainerOption {
	return func(config *runtimeapi.ContainerConfig) { config.Command = command }
}

// Shell runs a script with sh.
func Shell(script string) ContainerOption { return Command("sh", "-c", script) }

// Image sets the image. It leaves the command alone; add Command() to run the image's.
func Image(ref string) ContainerOption {
	return func(config *runtimeapi.ContainerConfig) {
		config.Image = &runtimeapi.ImageSpec{Image: ref, UserSpecifiedImage: ref}
	}
}

// Mount adds a writable bind mount.
func Mount(hostPath, containerPath string) ContainerOption {
	return func(config *runtimeapi.ContainerConfig) {
		config.Mounts = append(config.Mounts, &runtimeapi.Mount{HostPath: hostPath, ContainerPath: containerPath})
	}
}

// Container is a container of a [Pod], which is removed with it.
type Container struct {
	ID     string
	Config *runtimeapi.ContainerConfig
	Pod    *Pod

	client *Client
}

// ContainerConfig returns what kubelet would send for a new best-effort container of this pod.
// It sleeps in [BusyboxImage].
func (p *Pod) ContainerConfig(options ...ContainerOption) *runtimeapi.ContainerConfig {
	name := fmt.Sprintf("container-%d", p.containers.Add(1))
	labels := map[string]string{"io.kubernetes.container.name": name}
	maps.Copy(labels, p.Config.GetLabels())
	namespaces := &runtimeapi.NamespaceOption{}
	proto.Merge(namespaces, p.Config.GetLinux().GetSecurityContext().GetNamespaceOptions())
	config := &runtimeapi.ContainerConfig{
		Metadata:    &runtimeapi.ContainerMetadata{Name: name},
		Image:       &runtimeapi.ImageSpec{Image: BusyboxImage, UserSpecifiedImage: BusyboxImage},
		Command:     []string{"sleep", "86400"},
		Labels:      labels,
		Annotations: map[string]string{"io.kubernetes.container.restartCount": "0"},
		LogPath:     filepath.Join(name, "0.log"),
		Linux: &runtimeapi.LinuxContainerConfig{
			Resources: &runtimeapi.LinuxContainerResources{
				CpuPeriod:      100000,
				CpuShares:      2,
				OomScoreAdj:    1000,
				HugepageLimits: []*runtimeapi.HugepageLimit{{PageSize: "2MB"}},
			},
			SecurityContext: &runtimeapi.LinuxContainerSecurityContext{
				NamespaceOptions: namespaces,
				Seccomp:          &runtimeapi.SecurityProfile{ProfileType: runtimeapi.SecurityProfile_Unconfined},
				MaskedPaths: []string{
					"/proc/asound", "/proc/acpi", "/proc/interrupts", "/proc/kcore", "/proc/keys", "/proc/latency_stats", "/proc/timer_list",
					"/proc/timer_stats", "/proc/sched_debug", "/proc/scsi", "/sys/firmware", "/sys/devices/virtual/powercap",
				},
				ReadonlyPaths: []string{"/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger"},
			},
		},
	}
	if CgroupV2() {
		config.Linux.Resources.Unified = map[string]string{"memory.oom.group": "1"}
	}
	if dir := p.Config.GetLogDirectory(); dir != "" {
		require.NoError(p.client.t, os.MkdirAll(filepath.Join(dir, name), 0o755))
	}
	for _, option := range options {
		option(config)
	}
	return config
}

// TryCreate pulls the image unless it is present, creates the container, and returns the error of the create.
func (p *Pod) TryCreate(config *runtimeapi.ContainerConfig) (*Container, error) {
	p.client.t.Helper()
	p.client.Pull(config.GetImage().GetImage())
	response, err := call(p.client.Runtime.CreateContainer, &runtimeapi.CreateContainerRequest{
		PodSandboxId: p.ID, Config: config, SandboxConfig: p.Config,
	})
	if err != nil {
		return nil, err
	}
	return p.AdoptContainer(response.GetContainerId(), config), nil
}

// AdoptContainer wraps a container that the test created through the raw client.
func (p *Pod) AdoptContainer(id string, config *runtimeapi.ContainerConfig) *Container {
	return &Container{ID: id, Config: config, Pod: p, client: p.client}
}

// Create creates a container made by [Pod.ContainerConfig].
func (p *Pod) Create(options ...ContainerOption) *Container {
	p.client.t.Helper()
	container, err := p.TryCreate(p.ContainerConfig(options...))
	require.NoError(p.client.t, err, "CreateContainer")
	return container
}

// TryStart creates and starts a container, and returns the first error. The container is nil if the create failed.
func (p *Pod) TryStart(options ...ContainerOption) (*Container, error) {
	p.client.t.Helper()
	container, err := p.TryCreate(p.ContainerConfig(options...))
	if err != nil {
		return nil, err
	}
	_, err = call(p.client.Runtime.StartContainer, &runtimeapi.StartContainerRequest{ContainerId: container.ID})
	return container, err
}

// Start creates and starts a container.
func (p *Pod) Start(options ...ContainerOption) *Container {
	p.client.t.Helper()
	container := p.Create(options...)
	container.Start()
	return container
}

// RunToExit starts a container, and returns its exit code and logged output.
func (p *Pod) RunToExit(options ...ContainerOption) Result {
	p.client.t.Helper()
	container := p.Start(options...)
	code := container.WaitExit().GetExitCode()
	stdout, stderr := container.Output()
	return Result{Stdout: stdout, Stderr: stderr, ExitCode: int(code)}
}

// Start calls StartContainer.
func (c *Container) Start() {
	c.client.t.Helper()
	mustCall(c.client.t, c.client.Runtime.StartContainer, &runtimeapi.StartContainerRequest{ContainerId: c.ID})
}

// Stop calls StopContainer.
func (c *Container) Stop(graceSeconds int64) {
	c.client.t.Helper()
	mustCall(c.client.t, c.client.Runtime.StopContainer, &runtimeapi.StopContainerRequest{ContainerId: c.ID, Timeout: graceSeconds})
}

// Remove calls RemoveContainer.
func (c *Container) Remove() {
	c.client.t.Helper()
	mustCall(c.client.t, c.client.Runtime.RemoveContainer, &runtimeapi.RemoveContainerRequest{ContainerId: c.ID})
}

// Status calls ContainerStatus.
func (c *Container) Status() *runtimeapi.ContainerStatus {
	c.client.t.Helper()
	return mustCall(c.client.t, c.client.Runtime.ContainerStatus, &runtimeapi.ContainerStatusRequest{ContainerId: c.ID}).GetStatus()
}

// WaitExit returns the first status that says EXITED.
func (c *Container) WaitExit() *runtimeapi.ContainerStatus {
	c.client.t.Helper()
	var status *runtimeapi.ContainerStatus
	Eventually(c.client.t, "the container to exit", func() error {
		response, err := call(c.client.Runtime.ContainerStatus, &runtimeapi.ContainerStatusRequest{ContainerId: c.ID})
		if status = response.GetStatus(); err == nil && status.GetState() != runtimeapi.ContainerState_CONTAINER_EXITED {
			return fmt.Errorf("%s is %s", c.ID, status.GetState())
		}
		return err
	})
	return status
}

// Exec runs a command through ExecSync, whatever its exit code.
func (c *Container) Exec(command ...string) Result {
	c.client.t.Helper()
	response := mustCall(c.client.t, c.client.Runtime.ExecSync, &runtimeapi.ExecSyncRequest{ContainerId: c.ID, Cmd: command})
	return Result{Stdout: string(response.GetStdout()), Stderr: string(response.GetStderr()), ExitCode: int(response.GetExitCode())}
}

// Sh runs a script that must succeed through ExecSync, and returns its standard output as it is.
func (c *Container) Sh(script string) string {
	c.client.t.Helper()
	result := c.Exec("sh", "-c", script)
	require.Zero(c.client.t, result.ExitCode, "%s\n%s%s", script, result.Stdout, result.Stderr)
	return result.Stdout
}
