package runtime

import (
	"fmt"
	"path/filepath"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/sirupsen/logrus"
	"google.golang.org/protobuf/proto"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/crilog"
	"github.com/criserver/criserver/internal/host"
	"github.com/criserver/criserver/internal/spec"
	"github.com/criserver/criserver/proto/statev1"
)

type container struct {
	key      string
	pod      *pod
	lock     lock
	view     atomic.Pointer[containerView]
	follower atomic.Pointer[crilog.Follower]
	// ended closes once the container has exited or been removed.
	ended chan struct{}
	// released is set once the backend has freed the exited container. lock guards its changes.
	released atomic.Bool
	// askedToStop is set once the stop signal is sent. Many programs take a second one as "quit now".
	askedToStop atomic.Bool
	// killedAt is when we first sent SIGKILL.
	killedAt atomic.Pointer[time.Time]
	// interrupted is set once a stop has interrupted the latest start.
	interrupted atomic.Bool
	// queued marks a container that has a check waiting for its lock.
	queued atomic.Bool
	// hostPID is the main process while it is known to run on this kernel, and not in a sandbox.
	hostPID atomic.Int64
	// oom is set while the container may have a process. lock guards it.
	oom *host.OOMWatch
	upkeep
}

// containerView is an immutable snapshot.
type containerView struct {
	*statev1.Container
	listed *runtimeapi.Container
	status *runtimeapi.ContainerStatus
}

func newContainer(p *pod, record *statev1.Container) *container {
	c := &container{key: record.GetKey(), pod: p, lock: newLock(), ended: make(chan struct{})}
	c.view.Store(viewContainer(record))
	if record.GetPhase() == statev1.Container_EXITED {
		close(c.ended)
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

func (v *containerView) visible() bool { return v.GetPhase() != statev1.Container_CREATING }

func (v *containerView) running() bool { return v.GetPhase() == statev1.Container_RUNNING }

// live reports whether the container may have a process.
func (v *containerView) live() bool { return v.running() || v.GetPhase() == statev1.Container_STARTING }

func containerName(podID string, metadata *runtimeapi.ContainerMetadata) string {
	return fmt.Sprintf("container %q (attempt %d) in pod %s", metadata.GetName(), metadata.GetAttempt(), podID)
}

func (c *container) log() *logrus.Entry {
	v := c.view.Load()
	return c.pod.log().WithFields(logrus.Fields{"container": v.GetMetadata().GetName(), "container_id": v.GetId()})
}

func (c *container) noteKill() { c.killedAt.CompareAndSwap(nil, new(time.Now())) }

// end wakes those who wait for the container to stop. The caller holds its lock.
func (c *container) end() {
	select {
	case <-c.ended:
	default:
		close(c.ended)
	}
}

func (s *Service) ref(c *container) backend.Ref {
	return backend.Ref{ID: c.view.Load().GetId(), Key: c.key, Dir: s.store.Containers.Dir(c.key)}
}

// intend saves a change that is about to be made, and only then shows it.
func (s *Service) intend(c *container, change func(*statev1.Container)) error {
	record := proto.CloneOf(c.view.Load().Container)
	change(record)
	if err := s.store.Containers.Save(record); err != nil {
		return err
	}
	c.unsaved.Store(false)
	s.registry.showContainer(c, viewContainer(record))
	return nil
}

// note records a change that holds whether or not it can be saved, as notePod does.
func (s *Service) note(c *container, change func(*statev1.Container)) {
	record := proto.CloneOf(c.view.Load().Container)
	change(record)
	err := s.store.Containers.Save(record)
	if !c.unsaved.Swap(err != nil) && err != nil {
		c.log().WithError(err).Error("Keeping the container's record in memory until it can be saved")
	}
	s.registry.showContainer(c, viewContainer(record))
}
