package docker

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"github.com/docker/docker/api/types/container"
	"github.com/sirupsen/logrus"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/host/containerdapi"
	"github.com/criserver/criserver/internal/pauseprogram"
)

// CreatePause creates a pod's pause container.
func (b *Backend) CreatePause(ctx context.Context, pause *backend.Pause) (string, error) {
	d, err := b.daemon()
	if err != nil {
		return "", err
	}
	shortSeccomp := b.takesShortSeccomp(ctx, d, pause)
	if shortSeccomp {
		confined := *pause
		confined.Security.Seccomp = backend.Profile{Type: runtimeapi.SecurityProfile_Localhost, Localhost: pauseprogram.Seccomp}
		pause = &confined
	}
	request, err := b.pauseRequest(d, pause)
	if err != nil {
		return "", err
	}
	saved := d.newInfo(request)
	saved.ShortSeccomp = shortSeccomp
	if err := saved.save(pause.Ref); err != nil {
		return "", err
	}
	name := containerName(pauseName, pause.Pod.Config.GetMetadata(), pause.Pod.Config.GetMetadata().GetAttempt())
	return b.createNamed(ctx, d, request, name, pause.Ref.Key)
}

// Create creates a workload container.
func (b *Backend) Create(ctx context.Context, c *backend.Container) (string, error) {
	d, err := b.daemon()
	if err != nil {
		return "", err
	}
	if c, err = b.inPauseRuntime(ctx, d, c); err != nil {
		return "", err
	}
	request, err := b.containerRequest(d, c)
	if err != nil {
		return "", err
	}
	mounts, err := b.addDevices(ctx, d, request, c)
	if err != nil {
		return "", err
	}
	stage := &stage{dir: stageDir(c.Ref)}
	if request.HostConfig.Privileged && (c.Pod.Handler.Settings.NoHostDevices || d.privilegedFlagFails()) {
		if mounts, err = expandPrivileged(request.HostConfig, c, mounts, stage); err != nil {
			return "", err
		}
	}
	if mounts, err = spellMounts(request.HostConfig, mounts, c.Layout.Volumes, stage); err != nil {
		return "", err
	}
	if err := b.addMounts(ctx, d, request, mounts, stage); err != nil {
		return "", err
	}
	saved := d.newInfo(request)
	saved.CgroupFiles = cgroupSettings(c.Resources)
	if err := saved.save(c.Ref); err != nil {
		return "", err
	}

	name := containerName(c.Config.GetMetadata().GetName(), c.Pod.Config.GetMetadata(), c.Config.GetMetadata().GetAttempt())
	id, err := b.createNamed(ctx, d, request, name, c.Ref.Key)
	if errclass.Mentions(err, "max-buffer-size") {
		// The daemon has merged in this option from daemon.json. We cannot unset it, and it is valid only in
		// non-blocking mode (ValidateLogOpts in moby's daemon/logger/factory.go).
		request.HostConfig.LogConfig.Config["mode"] = string(container.LogModeNonBlock)
		request.HostConfig.LogConfig.Config["max-buffer-size"] = strconv.FormatInt(b.options.SpoolBytes, 10)
		return b.createNamed(ctx, d, request, name, c.Ref.Key)
	}
	return id, err
}

// createNamed adds a suffix to a name that is taken. Its holder may be cri-dockerd's, and is not ours to remove.
func (b *Backend) createNamed(ctx context.Context, d *daemon, request *container.CreateRequest, name, key string) (string, error) {
	id, err := d.create(ctx, request, name)
	if errors.Is(err, errclass.WrongState) && errclass.Mentions(err, "is already in use") {
		return d.create(ctx, request, fmt.Sprintf("%s_%.12s", name, key))
	}
	return id, err
}

func (d *daemon) create(ctx context.Context, request *container.CreateRequest, name string) (string, error) {
	created, err := askOrUndo(ctx, d, "container_create",
		func(ctx context.Context) (container.CreateResponse, error) {
			return containerdapi.RetrySnapshot(func() (container.CreateResponse, error) {
				return d.api.ContainerCreate(ctx, request.Config, request.HostConfig, nil, nil, name)
			})
		},
		func(late container.CreateResponse) { d.discard(ctx, late.ID) })
	for _, warning := range created.Warnings {
		if _, logged := d.warned.LoadOrStore(warning, true); !logged {
			logrus.WithField("container", created.ID).Warn("Docker warns: ", warning)
		}
	}
	return created.ID, explainUnknownRuntime(request.HostConfig.Runtime, err)
}

const maxNamePart = 253

var unsafeInName = regexp.MustCompile(`[^a-zA-Z0-9.-]`)

// containerName is the name that monitoring agents parse. Underscores only separate its parts.
func containerName(name string, pod *runtimeapi.PodSandboxMetadata, attempt uint32) string {
	parts := []string{"k8s", name, pod.GetName(), pod.GetNamespace(), pod.GetUid(), strconv.FormatUint(uint64(attempt), 10)}
	for i, part := range parts {
		part = unsafeInName.ReplaceAllString(part, "-")
		parts[i] = part[:min(len(part), maxNamePart)]
	}
	return strings.Join(parts, "_")
}
