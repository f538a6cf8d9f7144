package runtime

import (
	"context"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/lifecycle"
	"github.com/criserver/criserver/internal/spec"
	"github.com/criserver/criserver/internal/spec/validate"
	"github.com/criserver/criserver/internal/state"
	"github.com/criserver/criserver/proto/statev1"
)

// CreateContainer creates a container in a ready pod. Of the request's sandbox_config it reads only
// privileged and an adopted pod's log directory, and takes the rest from the pod's own record.
func (s *Service) CreateContainer(ctx context.Context, request *runtimeapi.CreateContainerRequest) (*runtimeapi.CreateContainerResponse, error) {
	p, err := s.admitContainer(ctx, request)
	if err != nil {
		return nil, err
	}
	s.pods.Used(p)
	config := request.GetConfig()
	name, digest := containerName(p.View().GetId(), config.GetMetadata()), containerDigest(config)
	id, err := s.containers.Create(ctx, name, digest, func(ctx context.Context, attempt *lifecycle.Attempt) (*container, error) {
		return s.buildContainer(ctx, attempt, p, config, digest)
	})
	if err != nil {
		return nil, err
	}
	return &runtimeapi.CreateContainerResponse{ContainerId: id}, nil
}

// admitContainer refuses, before any side effect, a request that is wrong or whose pod is not ready.
func (s *Service) admitContainer(ctx context.Context, request *runtimeapi.CreateContainerRequest) (*pod, error) {
	if err := validate.Container(request.GetConfig()); err != nil {
		return nil, err
	}
	p, err := s.findPod(request.GetPodSandboxId())
	if err != nil {
		return nil, err
	}
	if err := p.ready(); err != nil {
		return nil, err
	}
	if err := s.learnLogDirectory(ctx, p, request.GetSandboxConfig()); err != nil {
		return nil, err
	}
	return p, validate.ContainerInPod(request, p.View().GetConfig())
}

// buildContainer runs with the name reserved. Then comes commitContainer, or teardownContainer as the undo.
func (s *Service) buildContainer(ctx context.Context, attempt *lifecycle.Attempt, p *pod, config *runtimeapi.ContainerConfig, digest string) (*container, error) {
	// This holds no lock, because a mount's source may hang, and the pod must still be stoppable.
	readOnly := config.GetLinux().GetSecurityContext().GetReadonlyRootfs()
	inPod, err := s.podForSpec(p.View(), readOnly)
	if err != nil {
		return nil, err
	}
	resolved, err := s.resolver.Container(ctx, inPod, config, attempt.Stage)
	if err != nil {
		return nil, err
	}
	c := newContainer(p, containerRecord(p.View(), resolved, digest))

	attempt.Stage("waiting for " + s.traits.Name)
	return c, s.createInDaemon(ctx, attempt, c, &resolved.Container)
}

// containerRecord keeps what the status reports. The command and environment, which may hold secrets, stay out.
func containerRecord(v *podView, resolved *spec.Container, digest string) *statev1.Container {
	config := resolved.Config
	record := &statev1.Container{
		Key: state.NewKey(), PodKey: v.GetKey(), PodId: v.GetId(), RequestDigest: digest, CreatedAt: now(),
		Metadata: config.GetMetadata(), Labels: config.GetLabels(), Annotations: config.GetAnnotations(), Mounts: resolved.StatusMounts,
		Image: config.GetImage(), ImageId: resolved.Image.ID, ImageName: resolved.ImageName, ImageRef: resolved.ImageRef,
		Resources: resolved.Resources, User: resolved.User, StopSignal: int32(resolved.StopSignal), Tty: config.GetTty(), Stdin: config.GetStdin(),
		RequestRest: requestRest(config),
	}
	if dir := v.GetConfig().GetLogDirectory(); dir != "" {
		record.LogDirectory, record.LogPath = dir, config.GetLogPath()
	}
	return record
}

// createInDaemon saves the intent, and creates the container. It stays hidden.
func (s *Service) createInDaemon(ctx context.Context, attempt *lifecycle.Attempt, c *container, request *backend.Container) error {
	unlock, err := c.lockInReadyPod(ctx)
	if err != nil {
		return err
	}
	defer unlock()
	ctx, done := c.interruptible(ctx)
	defer done()

	if err := s.joinPIDNamespace(ctx, c.pod, request); err != nil {
		return err
	}
	c.pod.add(c)
	if err := s.containers.Begin(attempt, c); err != nil {
		return err
	}
	pod := c.pod.View()
	if err := s.relabelPodFiles(pod, request.Security.MountLabel); err != nil {
		return err
	}
	request.Ref, request.Pod, request.Labels = s.ref(c), pod.forBackend(request.Pod.Handler), s.containerLabels(pod, c.View().Container)
	id, err := s.createWithPlugins(ctx, c, request)
	if err != nil {
		return err
	}
	s.containers.Amend(c, func(r *statev1.Container) { r.Id = id }) // After a crash, the undo finds it by its key.
	return nil
}

// commitContainer makes the container visible, unless its pod was stopped while it waited for a caller.
func (s *Service) commitContainer(ctx context.Context, c *container) error {
	unlock, err := c.lockInReadyPod(ctx)
	if err != nil {
		return err
	}
	defer unlock()
	if err := s.containers.Intend(c, func(r *statev1.Container) { r.Phase = statev1.Container_CREATED }); err != nil {
		return err
	}
	s.announceCreated(ctx, c)
	return nil
}
