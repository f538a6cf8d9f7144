package runtime

import (
	"context"

	"google.golang.org/protobuf/proto"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/lifecycle"
	"github.com/criserver/criserver/internal/spec/mounts"
	"github.com/criserver/criserver/internal/spec/validate"
	"github.com/criserver/criserver/internal/state"
	"github.com/criserver/criserver/proto/statev1"
)

// CreateContainer creates a container in a ready pod. The pod's own record stands in for sandbox_config, but for privileged.
func (s *Service) CreateContainer(ctx context.Context, request *runtimeapi.CreateContainerRequest) (*runtimeapi.CreateContainerResponse, error) {
	config := request.GetConfig()
	if err := validate.Container(config); err != nil {
		return nil, err
	}
	p, err := s.findPod(request.GetPodSandboxId())
	if err != nil {
		return nil, err
	}
	v := p.view.Load()
	if err := p.ready(); err != nil {
		return nil, err
	}
	if err := validate.ContainerInPod(request, v.GetConfig()); err != nil {
		return nil, err
	}
	s.podNames.Used(podName(v.GetConfig().GetMetadata()), v.GetId())

	digest := containerDigest(config)
	id, err := s.containerNames.Create(ctx, containerName(v.GetId(), config.GetMetadata()), digest, func(stage func(string)) (lifecycle.Built, error) {
		var c *container
		err := s.detach(ctx, func(ctx context.Context) error {
			// Planning touches the mounts' sources, which may hang, so it holds no lock.
			plan, err := s.planContainer(ctx, v, config, stage)
			if err != nil {
				return err
			}
			c = newContainer(p, containerRecord(v, plan, digest))
			stage("waiting for " + s.traits.Name)
			return s.inReadyPod(ctx, c, func() error {
				ctx, done := c.interruptible(ctx)
				defer done()
				return s.buildContainer(ctx, c, plan)
			})
		})
		if err != nil {
			s.abandonContainer(ctx, c)
			return lifecycle.Built{}, err
		}
		return lifecycle.Built{Commit: func() (string, error) { return s.commitContainer(ctx, c) }, Undo: func() { s.abandonContainer(ctx, c) }}, nil
	})
	if err != nil {
		return nil, err
	}
	return &runtimeapi.CreateContainerResponse{ContainerId: id}, nil
}

func (p *pod) ready() error {
	if v := p.view.Load(); p.gone.Load() || v.GetPhase() != statev1.Pod_READY {
		return errclass.WrongState.Errorf("pod sandbox %s is not ready, and a sandbox is never reused: run a new one", v.GetId())
	}
	return nil
}

// inReadyPod runs work under the container's lock, while its pod cannot be stopped.
func (s *Service) inReadyPod(ctx context.Context, c *container, work func() error) error {
	return c.pod.lock.shared(ctx, func() error {
		if err := c.pod.ready(); err != nil {
			return err
		}
		return c.lock.exclusive(ctx, work)
	})
}

// containerRecord keeps what the status reports. The command and environment, which may hold secrets, stay out.
func containerRecord(v *podView, plan *backend.Container, digest string) *statev1.Container {
	config, image := plan.Config, plan.Image
	record := &statev1.Container{
		Key: state.NewKey(), PodKey: v.GetKey(), PodId: v.GetId(), RequestDigest: digest, CreatedAt: now(),
		Metadata: config.GetMetadata(), Labels: config.GetLabels(), Annotations: config.GetAnnotations(),
		Image: config.GetImage(), ImageId: image.ID, ImageName: imageName(config.GetImage(), image), ImageRef: imageRef(config.GetImage(), image),
		Resources: plan.Resources, User: plan.User, StopSignal: int32(plan.StopSignal), Tty: config.GetTty(), Stdin: config.GetStdin(),
	}
	if dir := v.GetConfig().GetLogDirectory(); dir != "" {
		record.LogDirectory, record.LogPath = dir, config.GetLogPath()
	}
	// The status echoes the paths as asked: kubelet finds the termination log by them.
	for i, asked := range config.GetMounts() {
		mount := proto.CloneOf(asked)
		if volume := plan.Mounts[i].GetImage(); volume != nil {
			mount.Image.ImageRef = volume.GetImage()
		}
		record.Mounts = append(record.Mounts, mount)
	}
	return record
}

func (s *Service) buildContainer(ctx context.Context, c *container, plan *backend.Container) error {
	if err := s.joinPID(ctx, c.pod, plan); err != nil {
		return err
	}
	v, record := c.pod.view.Load(), c.view.Load().Container
	s.registry.addContainer(c)
	if err := s.store.Containers.Save(record); err != nil {
		return err
	}
	plan.Ref, plan.Pod, plan.Labels = s.ref(c), v.forBackend(), s.containerLabels(v, record)
	if err := s.relabelPodFiles(v, plan.Security.MountLabel); err != nil {
		return err
	}
	plan.Mounts = mounts.ArrangeIn(plan.Layout, s.podMounts(v, plan.Config.GetLinux().GetSecurityContext().GetReadonlyRootfs()), plan.Mounts)
	id, err := s.createInDaemon(ctx, c, plan)
	if err != nil {
		return err
	}
	// The commit saves the ID. Until then the key finds the container.
	record = proto.CloneOf(c.view.Load().Container)
	record.Id = id
	s.registry.showContainer(c, viewContainer(record))
	return nil
}

// joinPID finds the process whose PID namespace the container joins.
func (s *Service) joinPID(ctx context.Context, p *pod, plan *backend.Container) error {
	options := plan.Config.GetLinux().GetSecurityContext().GetNamespaceOptions()
	plan.PIDMode = options.GetPid()
	switch {
	case plan.PIDMode == runtimeapi.NamespaceMode_TARGET:
		target, err := s.registry.findRunning(options.GetTargetId())
		if err != nil {
			return errclass.Invalid.Errorf("namespace_options.target_id: %w", err)
		}
		v := target.view.Load()
		if target.pod != p {
			return errclass.Invalid.Errorf("namespace_options.target_id: container %s is in another pod", v.GetId())
		}
		plan.JoinID, plan.JoinPID = v.GetId(), int(v.GetPid())
	case plan.PIDMode != runtimeapi.NamespaceMode_POD:
	case p.view.Load().security().GetNamespaceOptions().GetPid() == nodeMode:
		plan.PIDMode = nodeMode
	default:
		if err := s.ensurePause(ctx, p); err != nil {
			return err
		}
		v := p.view.Load()
		plan.JoinID, plan.JoinPID = v.GetPauseId(), int(v.GetPausePid())
	}
	return nil
}

func (s *Service) commitContainer(ctx context.Context, c *container) (string, error) {
	err := s.detach(ctx, func(ctx context.Context) error {
		return s.inReadyPod(ctx, c, func() error {
			if err := s.intend(c, func(r *statev1.Container) { r.Phase = statev1.Container_CREATED }); err != nil {
				return err
			}
			s.emit(c.pod, c.view.Load().GetId(), runtimeapi.ContainerEventType_CONTAINER_CREATED_EVENT)
			s.plugins.Created(ctx, c.pod.view.Load().Pod, c.view.Load().Container)
			return nil
		})
	})
	if err != nil {
		return "", err
	}
	return c.view.Load().GetId(), nil
}

// abandonContainer undoes a create, if it got as far as a record. What cannot be undone now is left to the supervisor.
func (s *Service) abandonContainer(ctx context.Context, c *container) {
	if c == nil || s.registry.containerByKey(c.key) == nil {
		return
	}
	c.abandoned.Store(true)
	if err := s.detach(ctx, func(ctx context.Context) error { return s.removeContainer(ctx, c) }); err != nil {
		c.log().WithError(err).Warn("Will try again to undo the container's creation")
		s.reconcileSoon()
	}
}
