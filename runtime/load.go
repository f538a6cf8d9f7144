package runtime

import (
	"context"
	"fmt"
	"os"
	"strings"

	"github.com/criserver/criserver/internal/state"
	"github.com/criserver/criserver/proto/statev1"
)

// unread is what start-up could not place, and the first reconcile rebuilds with the daemon's help.
type unread struct {
	pods, containers map[string]bool
	// homeless are whole records of containers whose pod's record is lost.
	homeless map[string]*statev1.Container
}

// load reads the state into memory, and resumes the logs of running containers.
func (s *Service) load() error {
	bootID, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return err
	}
	s.bootID = strings.TrimSpace(string(bootID))
	node, err := state.ReadNode(s.store.Root())
	if err != nil {
		return err
	}
	pods, damagedPods, err := s.store.Pods.Load()
	if err != nil {
		return err
	}
	containers, damagedContainers, err := s.store.Containers.Load()
	if err != nil {
		return err
	}
	if saved := node.GetBackend(); saved != "" && saved != s.traits.Name && len(pods) > 0 {
		return fmt.Errorf("%s holds pods that run on %s: remove them with --backend %[2]s first, or choose another --root-directory", s.store.Root(), saved)
	}
	s.restoreNode(node)

	used := map[string]bool{}
	for _, record := range containers {
		used[record.GetPodKey()] = true
	}
	for _, record := range pods {
		s.restorePod(record, used[record.GetKey()])
	}
	s.unread = unread{pods: setOf(append(damagedPods, s.unrecordedPods()...)), containers: setOf(damagedContainers), homeless: map[string]*statev1.Container{}}
	for _, record := range containers {
		if p := s.registry.podByKey(record.GetPodKey()); p != nil {
			s.restoreContainer(p, record)
		} else {
			s.unread.homeless[record.GetKey()] = record
		}
	}
	s.resumeLogs()
	return nil
}

// resumeLogs does not wait for a log whose filesystem hangs. That holds up only its own container.
func (s *Service) resumeLogs() {
	var jobs []func()
	_, containers := s.registry.all()
	for _, c := range containers {
		jobs = append(jobs, func() {
			_ = c.lock.exclusive(context.Background(), func() error {
				if c.view.Load().live() {
					s.resumeLog(c)
				}
				return nil
			})
		})
	}
	runWhileMoving(jobs)
}

func (s *Service) restorePod(record *statev1.Pod, used bool) *pod {
	if record.GetPhase() == statev1.Pod_READY && record.GetBootId() != s.bootID {
		record.Phase = statev1.Pod_BROKEN
	}
	p := newPod(record)
	v := p.view.Load()
	p.abandoned.Store(record.GetPhase() == statev1.Pod_CREATING)
	v.selinux().Reserve()
	if v.visible() && record.GetPhase() != statev1.Pod_REMOVING {
		s.podNames.Restore(podName(record.GetConfig().GetMetadata()), record.GetId(), record.GetRequestDigest(), used || record.GetPhase() != statev1.Pod_READY)
	}
	s.registry.addPod(p)
	return p
}

func (s *Service) restoreContainer(p *pod, record *statev1.Container) *container {
	c := newContainer(p, record)
	v := c.view.Load()
	c.abandoned.Store(!v.visible())
	if v.visible() {
		s.containerNames.Restore(containerName(v.GetPodId(), v.GetMetadata()), v.GetId(), v.GetRequestDigest(), v.GetPhase() != statev1.Container_CREATED)
	}
	if v.GetStartedAt() != 0 {
		s.options.Stats.Track(v.GetId(), int(v.GetPid()), v.GetLayerDir())
	}
	s.registry.addContainer(c)
	return c
}

// unrecordedPods finds pods that have pinned namespaces but have lost their whole state directory.
func (s *Service) unrecordedPods() []string {
	var keys []string
	entries, _ := os.ReadDir(s.options.RunDir) // It is absent until the first pod.
	for _, entry := range entries {
		if key := entry.Name(); state.IsKey(key) && s.registry.podByKey(key) == nil {
			keys = append(keys, key)
		}
	}
	return keys
}

func setOf(keys []string) map[string]bool {
	set := make(map[string]bool, len(keys))
	for _, key := range keys {
		set[key] = true
	}
	return set
}
