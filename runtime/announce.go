package runtime

import (
	"context"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/proto/statev1"
)

// Each step in an object's life is told here, once it has happened, to all who listen: the subscribers
// of GetContainerEvents, NRI plugins, the metrics and our log. None of them can fail the step.

const (
	createdEvent = runtimeapi.ContainerEventType_CONTAINER_CREATED_EVENT
	startedEvent = runtimeapi.ContainerEventType_CONTAINER_STARTED_EVENT
	stoppedEvent = runtimeapi.ContainerEventType_CONTAINER_STOPPED_EVENT
	deletedEvent = runtimeapi.ContainerEventType_CONTAINER_DELETED_EVENT
)

func (s *Service) announceCreated(ctx context.Context, c *container) {
	s.emit(c.pod, c.View().GetId(), createdEvent)
	s.plugins.Created(ctx, c.pod.View().Pod, c.View().Container)
}

func (s *Service) announceStarted(ctx context.Context, c *container) {
	s.emit(c.pod, c.View().GetId(), startedEvent)
	s.plugins.Started(ctx, c.pod.View().Pod, c.View().Container)
	c.Log().Info("Container is started")
}

func (s *Service) announceExited(ctx context.Context, c *container) {
	v := c.View()
	if v.GetReason() == reasonOOMKilled {
		s.options.Metrics.OOMKilled()
	}
	s.applyUpdatesSoon(s.plugins.Stopped(ctx, c.pod.View().Pod, v.Container))
	s.emit(c.pod, v.GetId(), stoppedEvent)
	c.Log().WithField("code", v.GetExitCode()).WithField("reason", v.GetReason()).Info("Container has exited")
}

func (s *Service) announceRemoved(ctx context.Context, c *container, last *containerView) {
	if last.Visible() || c.knownToPlugins.Load() {
		s.applyUpdatesSoon(s.plugins.Removed(ctx, c.pod.View().Pod, last.Container))
	}
	if last.Visible() {
		s.emit(c.pod, last.GetId(), deletedEvent)
	}
}

func (s *Service) announcePodReady(p *pod) {
	s.emit(p, p.View().GetId(), createdEvent)
	s.emit(p, p.View().GetId(), startedEvent)
	p.Log().WithField("ips", p.View().GetIps()).Info("Pod is ready")
}

func (s *Service) announcePodBroken(p *pod, fault string) {
	s.emit(p, p.View().GetId(), stoppedEvent)
	p.Log().Warn("Pod is not ready: " + fault)
}

// announcePodStopping tells the plugins of a pod's stop once, however many tries the stop takes. A stop
// that recovery finishes before NRI is running is told with the next stop or removal of the pod.
func (s *Service) announcePodStopping(ctx context.Context, p *pod) {
	switch v := p.View(); {
	case v.GetNriStopPending() && s.plugins.Running():
		s.plugins.StopPod(ctx, v.Pod)
		s.pods.Record(p, func(r *statev1.Pod) { r.NriStopPending = false })
	case p.knownToPlugins.Load() && !v.Visible():
		s.plugins.StopPod(ctx, v.Pod)
	}
}

func (s *Service) announcePodStopped(p *pod) {
	s.emit(p, p.View().GetId(), stoppedEvent)
	p.Log().Info("Pod is stopped")
}

func (s *Service) announcePodRemoved(ctx context.Context, p *pod, last *podView) {
	if last.Visible() || p.knownToPlugins.Load() {
		s.plugins.RemovePod(ctx, last.Pod)
	}
	if last.Visible() {
		s.emit(p, last.GetId(), deletedEvent)
		p.Log().Info("Pod is removed")
	}
}
