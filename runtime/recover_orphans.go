package runtime

import (
	"cmp"
	"context"
	"encoding/json"
	"slices"
	"syscall"
	"time"

	"github.com/sirupsen/logrus"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/state"
	"github.com/criserver/criserver/proto/statev1"
)

// adoptOrphans deals with what we labelled but have no record of. What has run, or has a damaged
// record, is listed again so that kubelet can stop and remove it. The rest was left by a cut-short
// create, and the jobs returned remove it. The first reconcile, beside which no call runs, asks
// the daemon nothing, so no stuck container can leave the first lists incomplete.
func (s *Service) adoptOrphans(ctx context.Context, listed []backend.Listed, first bool) (jobs []func()) {
	s.forgetLostAdoptions(listed)
	// Pause containers come first: they hold a pod's ID.
	slices.SortStableFunc(listed, func(a, b backend.Listed) int {
		return cmp.Compare(b.Labels[backend.LabelRole], a.Labels[backend.LabelRole])
	})
	for _, item := range listed {
		ref, orphaned := s.orphaned(item)
		if !orphaned {
			continue
		}
		if !first && item.Labels[backend.LabelRole] != backend.RoleScratch {
			// An object leaves memory only after it has left the daemon. So if the daemon has it
			// now, it is an orphan, and not something removed since the list.
			current, err := s.backend.Inspect(ctx, ref)
			if err != nil {
				continue
			}
			item.Phase = current.Phase
		}
		if !s.adopt(item) {
			jobs = append(jobs, func() { s.discard(ref) })
		}
	}

	for _, record := range s.lost.podless {
		labels := record.GetLabels()
		who := identity{Pod: labels[backend.LabelPodName], Namespace: labels[backend.LabelPodNamespace], UID: labels[backend.LabelPodUID]}
		s.restoreContainer(s.rebuildPod(record.GetPodKey(), record.GetPodId(), who, time.Unix(0, record.GetCreatedAt())), record)
	}
	for key := range s.lost.pods {
		s.rebuildPod(key, key, identity{}, time.Now())
	}
	for key := range s.lost.containers {
		// The daemon has nothing for it, but it may have mounts, which only the backend knows.
		jobs = append(jobs, func() { s.discard(backend.Ref{Key: key}) })
	}
	s.lost = lostRecords{}
	return jobs
}

// orphaned reports whether nothing in memory accounts for a listed container.
func (s *Service) orphaned(item backend.Listed) (backend.Ref, bool) {
	key := item.Labels[backend.LabelKey]
	if !state.IsKey(key) {
		return backend.Ref{}, false
	}
	ref := backend.Ref{ID: item.ID, Key: key, Dir: s.store.Containers.Dir(key)}
	switch item.Labels[backend.LabelRole] {
	case backend.RoleScratch:
		return ref, true // The backend lists none that is in use.
	case backend.RolePause:
		ref.Dir = s.store.Pods.Dir(key)
		return ref, s.pods.ByKey(key) == nil
	case backend.RoleContainer:
		return ref, s.containers.ByKey(key) == nil && state.IsKey(item.Labels[backend.LabelPodKey])
	}
	return ref, false
}

// adopt gives an orphan a record, and reports false for one that never ran and had none.
func (s *Service) adopt(item backend.Listed) bool {
	role, key := item.Labels[backend.LabelRole], item.Labels[backend.LabelKey]
	record := s.lost.podless[key]
	if role == backend.RoleScratch || item.Phase == backend.Created && record == nil && !s.lost.pods[key] && !s.lost.containers[key] {
		return false
	}
	var who identity
	_ = json.Unmarshal([]byte(item.Labels[backend.LabelIdentity]), &who) // What stays empty gets a name when it is rebuilt.
	if role == backend.RolePause {
		s.rebuildPod(key, item.ID, who, item.CreatedAt)
		return true
	}
	p := s.rebuildPod(item.Labels[backend.LabelPodKey], item.Labels[backend.LabelPodID], who, item.CreatedAt)
	if record != nil {
		s.restoreContainer(p, record)
	} else {
		s.rebuildContainer(p, item, who)
	}
	delete(s.lost.podless, key)
	delete(s.lost.containers, key)
	return true
}

// discard removes a daemon object that no record describes.
func (s *Service) discard(ref backend.Ref) {
	ref.Dir = s.store.Containers.Dir(ref.Key)
	s.runner.Background(func(ctx context.Context) {
		err := s.backend.Remove(ctx, ref)
		if err == nil {
			err = s.system.containers.Delete(ref.Key)
		}
		if err != nil && ctx.Err() == nil {
			logrus.WithError(err).WithField("container_id", ref.ID).Warn("Cannot remove a container that has no record")
		}
	})
}

// rebuildPod returns the pod with this key. One whose record is lost is not ready, and is taken to
// hold everything that a pod can, so that stopping it frees all.
func (s *Service) rebuildPod(key, id string, who identity, createdAt time.Time) *pod {
	if p := s.pods.ByKey(key); p != nil {
		return p
	}
	who.Pod, who.Namespace, who.UID = cmp.Or(who.Pod, "damaged-"+key[:12]), cmp.Or(who.Namespace, "unknown"), cmp.Or(who.UID, key)
	record := &statev1.Pod{
		Key: key, Id: cmp.Or(id, key), Phase: statev1.Pod_BROKEN, Rebuilt: true, CreatedAt: createdAt.UnixNano(), BootId: s.system.bootID,
		Config: &runtimeapi.PodSandboxConfig{
			Metadata: &runtimeapi.PodSandboxMetadata{Name: who.Pod, Namespace: who.Namespace, Uid: who.UID, Attempt: who.PodAttempt},
			Labels:   who.kubeletLabels(),
		},
		Namespaces: s.namespacePaths(key), ShmPath: s.shmPath(key), HasPause: true, Attachment: &statev1.Attachment{},
	}
	if s.lost.adopted[key] {
		record.Adopted, record.PauseId = true, key
	}
	p := newPod(record)
	s.pods.Adopt(p)
	p.Log().Warn("The pod's record was lost: it is listed as not ready, so that it can be removed")
	return p
}

// rebuildContainer leaves the record at STARTING, so that the next check takes the state from the daemon.
func (s *Service) rebuildContainer(p *pod, item backend.Listed, who identity) {
	key := item.Labels[backend.LabelKey]
	labels := withoutReserved(item.Labels)
	delete(labels, backend.LabelPodID)
	record := &statev1.Container{
		Key: key, Id: item.ID, PodKey: p.Key(), PodId: p.View().GetId(), Phase: statev1.Container_STARTING, CreatedAt: item.CreatedAt.UnixNano(),
		Metadata: &runtimeapi.ContainerMetadata{Name: cmp.Or(who.Container, "damaged-"+key[:12]), Attempt: who.Attempt}, Labels: labels,
		Image: &runtimeapi.ImageSpec{Image: who.ImageID}, ImageId: who.ImageID, ImageName: who.ImageID, ImageRef: who.ImageID,
		StopSignal: int32(syscall.SIGTERM), LogDirectory: who.LogDir, LogPath: who.LogPath,
	}
	c := newContainer(p, record)
	p.add(c)
	s.containers.Adopt(c)
	c.Log().Warn("The container's record was lost, and has been rebuilt from its labels")
}
