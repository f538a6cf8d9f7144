package runtime

import (
	"context"
	"fmt"
	"os"

	"github.com/criserver/criserver/internal/state"
	"github.com/criserver/criserver/proto/statev1"
)

// lostRecords is what start-up could not read or place. The first reconcile rebuilds it with the daemon's help.
type lostRecords struct {
	// pods and containers are the keys of the objects whose record is damaged or missing.
	pods, containers map[string]bool
	// podless are whole records of containers whose pod's record is lost.
	podless map[string]*statev1.Container
	// adopted are those of the pods whose pause container is cri-dockerd's.
	adopted map[string]bool
}

// load reads the state into memory, and resumes the logs of running containers.
func (s *Service) load() error {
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
	if pods, containers, err = s.undoAdoptions(pods, containers); err != nil {
		return err
	}

	used := map[string]bool{}
	for _, record := range containers {
		used[record.GetPodKey()] = true
	}
	for _, record := range pods {
		if record.GetPhase() == statev1.Pod_READY && record.GetBootId() != s.system.bootID {
			record.Phase = statev1.Pod_BROKEN
		}
		s.restorePod(newPod(record), used[record.GetKey()])
	}
	s.lost = lostRecords{
		pods: setOf(append(damagedPods, s.unrecordedPods()...)), containers: setOf(damagedContainers),
		podless: map[string]*statev1.Container{}, adopted: map[string]bool{},
	}
	for _, record := range containers {
		if p := s.pods.ByKey(record.GetPodKey()); p != nil {
			s.restoreContainer(p, record)
		} else {
			s.lost.podless[record.GetKey()] = record
		}
	}
	s.resumeLogs()
	return nil
}

// resumeLogs does not wait for a log whose filesystem hangs. That holds up only its own container.
func (s *Service) resumeLogs() {
	var jobs []func()
	for _, c := range s.containers.All() {
		jobs = append(jobs, func() {
			unlock, _ := c.Exclusive(context.Background()) // Only the end of the context could fail it.
			defer unlock()
			if c.View().live() {
				s.resumeLog(c)
			}
		})
	}
	runWhileMoving(jobs)
}

// restorePod takes up a record. used says whether the pod has containers, which shows that its ID was delivered.
func (s *Service) restorePod(p *pod, used bool) {
	v := p.View()
	v.selinux().Reserve()
	s.pods.Restore(p, used || v.GetPhase() != statev1.Pod_READY)
}

func (s *Service) restoreContainer(p *pod, record *statev1.Container) {
	if record.GetStartedAt() != 0 {
		s.options.Stats.Track(record.GetId(), int(record.GetPid()), record.GetLayerDir())
	}
	c := newContainer(p, record)
	p.add(c)
	s.containers.Restore(c, record.GetPhase() != statev1.Container_CREATED)
}

// unrecordedPods finds pods that have pinned namespaces but have lost their whole state directory.
func (s *Service) unrecordedPods() []string {
	var keys []string
	entries, _ := os.ReadDir(s.options.RunDir) // It is absent until the first pod.
	for _, entry := range entries {
		if key := entry.Name(); state.IsKey(key) && s.pods.ByKey(key) == nil {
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
