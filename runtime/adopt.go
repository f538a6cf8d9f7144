package runtime

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"maps"
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/sirupsen/logrus"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/state"
	"github.com/criserver/criserver/proto/statev1"
)

// started tells the scratch containers of an earlier run from those in use now.
var started = time.Now()

// adoptOrphans deals with what we labelled but have no record of. What has run, or has a damaged
// record, is listed again so that kubelet can stop and remove it. The rest is debris of a cut-short create.
func (s *Service) adoptOrphans(ctx context.Context, listed []backend.Listed) {
	// Pause containers come first: they hold a pod's ID.
	slices.SortStableFunc(listed, func(a, b backend.Listed) int {
		return cmp.Compare(b.Labels[backend.LabelRole], a.Labels[backend.LabelRole])
	})
	for _, item := range listed {
		if err := s.adopt(ctx, item); err != nil && ctx.Err() == nil {
			logrus.WithError(err).WithField("container_id", item.ID).Warn("Will look again at a container that has no record")
		}
	}
	if ctx.Err() != nil {
		return
	}
	for _, record := range s.unread.homeless {
		if s.registry.containerByKey(record.GetKey()) == nil {
			labels := record.GetLabels()
			who := identity{Pod: labels[backend.LabelPodName], Namespace: labels[backend.LabelPodNamespace], UID: labels[backend.LabelPodUID]}
			s.restoreContainer(s.rebuildPod(record.GetPodKey(), record.GetPodId(), who, time.Unix(0, record.GetCreatedAt())), record)
		}
	}
	for key := range s.unread.pods {
		s.rebuildPod(key, key, identity{}, time.Now())
	}
	for key := range s.unread.containers {
		if s.registry.containerByKey(key) == nil && !slices.ContainsFunc(listed, hasKey(key)) {
			// The daemon has nothing for it. It may still have mounts, which only the backend knows.
			if err := s.discard(ctx, backend.Ref{Key: key}); err != nil {
				logrus.WithError(err).WithField("key", key).Warn("Cannot remove what is left of a damaged container")
				continue
			}
			delete(s.unread.containers, key)
		}
	}
	s.unread.homeless, s.unread.pods = nil, nil
}

func hasKey(key string) func(backend.Listed) bool {
	return func(item backend.Listed) bool { return item.Labels[backend.LabelKey] == key }
}

func (s *Service) adopt(ctx context.Context, item backend.Listed) error {
	role, key, podKey := item.Labels[backend.LabelRole], item.Labels[backend.LabelKey], item.Labels[backend.LabelPodKey]
	ref := backend.Ref{ID: item.ID, Key: key}
	switch {
	case !state.IsKey(key):
		return nil
	case role == backend.RoleScratch && item.CreatedAt.Before(started.Truncate(time.Second)):
		return s.discard(ctx, ref)
	case role == backend.RolePause && s.registry.podByKey(key) == nil:
		ref.Dir = s.store.Pods.Dir(key)
	case role == backend.RoleContainer && s.registry.containerByKey(key) == nil && state.IsKey(podKey):
		ref.Dir = s.store.Containers.Dir(key)
	default:
		return nil
	}
	// An object leaves the registry only after it has left the daemon. So if the daemon has it now,
	// it is an orphan, and not something removed since the list.
	current, err := s.backend.Inspect(ctx, ref)
	if err != nil {
		return errclass.NotFound.Ignore(err)
	}
	homeless := slices.IndexFunc(s.unread.homeless, func(r *statev1.Container) bool { return r.GetKey() == key })
	if current.Phase == backend.Created && homeless < 0 && !s.unread.pods[key] && !s.unread.containers[key] {
		return s.discard(ctx, ref)
	}

	var who identity
	_ = json.Unmarshal([]byte(item.Labels[backend.LabelIdentity]), &who) // rebuildPod names what stays empty.
	if role == backend.RolePause {
		s.rebuildPod(key, item.ID, who, item.CreatedAt)
		return nil
	}
	p := s.rebuildPod(podKey, item.Labels[backend.LabelPodID], who, item.CreatedAt)
	if homeless >= 0 {
		s.restoreContainer(p, s.unread.homeless[homeless])
		return nil
	}
	delete(s.unread.containers, key)
	return s.rebuildContainer(p, item, who)
}

// discard removes a daemon object that no record describes.
func (s *Service) discard(ctx context.Context, ref backend.Ref) error {
	ref.Dir = s.store.Containers.Dir(ref.Key)
	if err := s.backend.Remove(ctx, ref); err != nil {
		return err
	}
	return s.store.Containers.Delete(ref.Key)
}

// rebuildPod returns the pod with this key. One whose record is lost is not ready, and is taken to
// hold everything that a pod can, so that stopping it frees all.
func (s *Service) rebuildPod(key, id string, who identity, createdAt time.Time) *pod {
	if p := s.registry.podByKey(key); p != nil {
		return p
	}
	who.Pod, who.Namespace, who.UID = cmp.Or(who.Pod, "damaged-"+key[:12]), cmp.Or(who.Namespace, "unknown"), cmp.Or(who.UID, key)
	record := &statev1.Pod{
		Key: key, Id: cmp.Or(id, key), Phase: statev1.Pod_BROKEN, Rebuilt: true, CreatedAt: createdAt.UnixNano(), BootId: s.bootID,
		Config: &runtimeapi.PodSandboxConfig{
			Metadata: &runtimeapi.PodSandboxMetadata{Name: who.Pod, Namespace: who.Namespace, Uid: who.UID, Attempt: who.PodAttempt},
			Labels:   who.kubeletLabels(),
		},
		Namespaces: s.namespacePaths(key), ShmPath: s.shmPath(key), HasPause: true, Attachment: &statev1.Attachment{},
	}
	unsaved := s.store.Pods.Save(record) != nil
	p := s.restorePod(record, true)
	p.unsaved.Store(unsaved)
	p.log().Warn("The pod's record was lost: it is listed as not ready, so that it can be removed")
	return p
}

// rebuildContainer leaves the record at STARTING, so that the next check takes the state from the daemon.
func (s *Service) rebuildContainer(p *pod, item backend.Listed, who identity) error {
	key := item.Labels[backend.LabelKey]
	labels := withoutReserved(item.Labels)
	maps.DeleteFunc(labels, func(name, _ string) bool { return name == backend.LabelPodID })
	record := &statev1.Container{
		Key: key, Id: item.ID, PodKey: p.key, PodId: p.view.Load().GetId(), Phase: statev1.Container_STARTING, CreatedAt: item.CreatedAt.UnixNano(),
		Metadata: &runtimeapi.ContainerMetadata{Name: cmp.Or(who.Container, "damaged-"+key[:12]), Attempt: who.Attempt}, Labels: labels,
		Image: &runtimeapi.ImageSpec{Image: who.ImageID}, ImageId: who.ImageID, ImageName: who.ImageID, ImageRef: who.ImageID,
		StopSignal: int32(syscall.SIGTERM), LogDirectory: who.LogDir, LogPath: who.LogPath,
	}
	if err := os.Mkdir(s.store.Containers.Dir(key), 0o700); err != nil && !errors.Is(err, os.ErrExist) {
		return err
	}
	s.restoreContainer(p, record)
	c := s.registry.containerByKey(key)
	c.unsaved.Store(true)
	c.log().Warn("The container's record was lost, and has been rebuilt from its labels")
	return nil
}
