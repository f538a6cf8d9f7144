package runtime

import (
	"context"
	"fmt"
	"path/filepath"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/sirupsen/logrus"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/lifecycle"
	"github.com/criserver/criserver/internal/spec"
	"github.com/criserver/criserver/proto/statev1"
)

type container struct {
	*lifecycle.Object[*statev1.Container, *containerView]
	pod *pod
	// log is set while the output is being copied to the log.
	log atomic.Pointer[containerLog]
	// oom is set while the container may have a process. The lock guards it.
	oom oomWatch
	// hostPID is the main process, once it is known to be no sandbox's.
	hostPID atomic.Int64
	// ended closes once the container has exited or been removed, which end does.
	ended chan struct{}
	end   func()
	// inspectErr is set while the latest inspect has failed.
	inspectErr atomic.Pointer[error]
	// released is set once the backend has freed the exited container. The lock guards its changes.
	released atomic.Bool
	// askedToStop is set once the stop signal is sent. Many programs take a second one as "quit now".
	askedToStop atomic.Bool
	// killedAt is when we first sent SIGKILL.
	killedAt atomic.Pointer[time.Time]
	// interrupted is set once a stop has interrupted the latest start.
	interrupted atomic.Bool
	// knownToPlugins marks a hidden container that NRI plugins have been told of.
	knownToPlugins atomic.Bool
}

// containerView is an immutable snapshot.
type containerView struct {
	*statev1.Container
	listed *runtimeapi.Container
	status *runtimeapi.ContainerStatus
}

func newContainer(p *pod, record *statev1.Container) *container {
	c := &container{Object: lifecycle.NewObject(viewContainer(record)), pod: p, ended: make(chan struct{})}
	c.end = sync.OnceFunc(func() { close(c.ended) })
	if record.GetPhase() == statev1.Container_EXITED {
		c.end()
	}
	return c
}

func viewContainer(r *statev1.Container) *containerView {
	state := runtimeapi.ContainerState_CONTAINER_CREATED
	switch r.GetPhase() {
	case statev1.Container_RUNNING:
		state = runtimeapi.ContainerState_CONTAINER_RUNNING
	case statev1.Container_EXITED:
		state = runtimeapi.ContainerState_CONTAINER_EXITED
	}
	v := &containerView{Container: r}
	v.listed = &runtimeapi.Container{
		Id: r.GetId(), PodSandboxId: r.GetPodId(), Metadata: r.GetMetadata(), State: state, CreatedAt: r.GetCreatedAt(),
		Image: r.GetImage(), ImageRef: r.GetImageRef(), ImageId: r.GetImageId(), Labels: r.GetLabels(), Annotations: r.GetAnnotations(),
	}
	v.status = &runtimeapi.ContainerStatus{
		Id: r.GetId(), Metadata: r.GetMetadata(), State: state,
		CreatedAt: r.GetCreatedAt(), StartedAt: r.GetStartedAt(), FinishedAt: r.GetFinishedAt(),
		ExitCode: r.GetExitCode(), Reason: r.GetReason(), Message: r.GetMessage(),
		Image: &runtimeapi.ImageSpec{
			Image: r.GetImageName(), UserSpecifiedImage: r.GetImage().GetUserSpecifiedImage(),
			Annotations: r.GetImage().GetAnnotations(), RuntimeHandler: r.GetImage().GetRuntimeHandler(),
		},
		ImageRef: r.GetImageRef(), ImageId: r.GetImageId(),
		Labels: r.GetLabels(), Annotations: r.GetAnnotations(), Mounts: r.GetMounts(),
		Resources:  &runtimeapi.ContainerResources{Linux: r.GetResources()},
		User:       &runtimeapi.ContainerUser{Linux: r.GetUser()},
		StopSignal: spec.SignalToCRI(syscall.Signal(r.GetStopSignal())),
	}
	if r.GetLogPath() != "" {
		v.status.LogPath = filepath.Join(r.GetLogDirectory(), r.GetLogPath())
	}
	return v
}

func (v *containerView) Record() *statev1.Container { return v.Container }
func (v *containerView) Name() string               { return containerName(v.GetPodId(), v.GetMetadata()) }
func (v *containerView) Visible() bool              { return v.GetPhase() != statev1.Container_CREATING }
func (v *containerView) BeingRemoved() bool         { return v.GetRemoving() }

func (v *containerView) running() bool { return v.GetPhase() == statev1.Container_RUNNING }

// live reports whether the container may have a process.
func (v *containerView) live() bool { return v.running() || v.GetPhase() == statev1.Container_STARTING }

func containerName(podID string, metadata *runtimeapi.ContainerMetadata) string {
	return fmt.Sprintf("container %q (attempt %d) in pod %s", metadata.GetName(), metadata.GetAttempt(), podID)
}

func (c *container) Log() *logrus.Entry {
	v := c.View()
	return c.pod.Log().WithFields(logrus.Fields{"container": v.GetMetadata().GetName(), "container_id": v.GetId()})
}

func (c *container) markKilled() { c.killedAt.CompareAndSwap(nil, new(time.Now())) }

// lockInReadyPod locks the container, and shares its pod's lock so that the pod cannot be stopped meanwhile.
func (c *container) lockInReadyPod(ctx context.Context) (unlock func(), err error) {
	unlockPod, err := c.pod.Shared(ctx)
	if err != nil {
		return nil, err
	}
	if err := c.pod.ready(); err != nil {
		unlockPod()
		return nil, err
	}
	unlockContainer, err := c.Exclusive(ctx)
	if err != nil {
		unlockPod()
		return nil, err
	}
	return func() {
		unlockContainer()
		unlockPod()
	}, nil
}

func (s *Service) ref(c *container) backend.Ref {
	return backend.Ref{ID: c.View().GetId(), Key: c.Key(), Dir: s.store.Containers.Dir(c.Key())}
}
