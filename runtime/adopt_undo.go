package runtime

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"github.com/sirupsen/logrus"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/state"
	"github.com/criserver/criserver/network"
	"github.com/criserver/criserver/proto/statev1"
)

// forget deletes what adoption has saved of a pod, and leaves the pod itself as it is. The pod's record
// goes last, so that a restart finishes the work if it says that it is being adopted.
func (sys system) forget(runDir string, pod *statev1.Pod, containers []*statev1.Container) error {
	if err := sys.unpin(viewPod(pod).paths()); err != nil {
		return err
	}
	if err := os.RemoveAll(filepath.Join(runDir, pod.GetKey())); err != nil {
		return err
	}
	for _, record := range containers {
		if err := sys.containers.Delete(record.GetKey()); err != nil {
			return err
		}
	}
	return sys.pods.Delete(pod.GetKey())
}

// adoptedIn returns the pod's adopted containers, and all others.
func adoptedIn(podKey string, all []*statev1.Container) (adopted, others []*statev1.Container) {
	for _, record := range all {
		if record.GetAdopted() && record.GetPodKey() == podKey {
			adopted = append(adopted, record)
		} else {
			others = append(others, record)
		}
	}
	return adopted, others
}

// undoAdoptions forgets the adoptions that a crash cut short, and returns the other records. The first reconcile begins them again.
func (s *Service) undoAdoptions(pods []*statev1.Pod, containers []*statev1.Container) ([]*statev1.Pod, []*statev1.Container, error) {
	for _, pod := range pods {
		if !pod.GetAdopting() {
			continue
		}
		var adopted []*statev1.Container
		adopted, containers = adoptedIn(pod.GetKey(), containers)
		if err := s.system.forget(s.options.RunDir, pod, adopted); err != nil {
			return nil, nil, fmt.Errorf("undo the adoption of pod %s: %w", pod.GetId(), err)
		}
	}
	return slices.DeleteFunc(pods, (*statev1.Pod).GetAdopting), containers, nil
}

// forgetLostAdoptions is for an adopted pod whose record is lost, and that was not adopted again. It is
// cri-dockerd's once more. One with a container of ours cannot be given back, and is rebuilt like any other,
// with its adopted containers, so that its address is not freed under them.
func (s *Service) forgetLostAdoptions(listed []backend.Listed) {
	for _, item := range listed {
		if !s.lost.pods[item.ID] || item.Labels[backend.LabelKey] != "" {
			continue
		}
		if slices.ContainsFunc(listed, func(other backend.Listed) bool { return other.Labels[backend.LabelPodKey] == item.ID }) {
			s.lost.adopted[item.ID] = true
			continue
		}
		adopted, _ := adoptedIn(item.ID, slices.Collect(maps.Values(s.lost.podless)))
		if err := s.system.forget(s.options.RunDir, &statev1.Pod{Key: item.ID, Namespaces: s.namespacePaths(item.ID)}, adopted); err != nil {
			logrus.WithError(err).WithField("pod_id", item.ID).Warn("Cannot delete what is left of an adopted pod's state")
		}
		delete(s.lost.pods, item.ID)
		for _, record := range adopted {
			delete(s.lost.podless, record.GetKey())
		}
	}
}

// ForgetAdopted gives every adopted pod back to cri-dockerd as it runs. No Service may be using the store.
// It refuses if such a pod has a container of ours, whose log no one would copy any more.
func ForgetAdopted(store *state.Store, runDir string) error {
	return system{pods: store.Pods, containers: store.Containers, unpin: network.Unpin}.forgetAdopted(store, runDir)
}

func (sys system) forgetAdopted(store *state.Store, runDir string) error {
	pods, _, err := store.Pods.Load()
	if err != nil {
		return err
	}
	containers, _, err := store.Containers.Load()
	if err != nil {
		return err
	}
	for _, pod := range pods {
		if !pod.GetAdopted() {
			continue
		}
		adopted, others := adoptedIn(pod.GetKey(), containers)
		if slices.ContainsFunc(others, func(c *statev1.Container) bool { return c.GetPodKey() == pod.GetKey() }) {
			return fmt.Errorf("%s has containers that criserver made: remove it through criserver first", viewPod(pod).Name())
		}
		pod.Adopting = true
		if err := sys.pods.Save(pod); err != nil {
			return err
		}
		if err := sys.forget(runDir, pod, adopted); err != nil {
			return err
		}
	}
	return nil
}
