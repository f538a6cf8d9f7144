package migrate

import (
	"context"
	"fmt"
	"slices"

	"github.com/criserver/criserver/cmd/criserver/internal/migrate/pods"
	"github.com/criserver/criserver/internal/config"
)

// removalRounds allows for calls of the stopped kubelet that were still under way, and add to the list.
const removalRounds = 3

func (v *move) listOldPods(ctx context.Context) ([]*pods.Pod, error) {
	if err := v.ensureOldServer(ctx); err != nil {
		return nil, err
	}
	return v.listPods(ctx, v.OldEndpoint)
}

func (v *move) listOurPods(ctx context.Context) ([]*pods.Pod, error) {
	if err := v.systemctl(ctx, "start", criserverUnits...); err != nil {
		return nil, err
	}
	return v.listPods(ctx, v.Endpoint)
}

func (v *move) recordOldPods(ctx context.Context) error {
	all, err := v.listOldPods(ctx)
	if err != nil {
		return err
	}
	return v.record(all)
}

func (v *move) recordOurPods(ctx context.Context) error {
	all, err := v.listOurPods(ctx)
	if err != nil {
		return err
	}
	return v.record(all)
}

func (v *move) stopOldPods(ctx context.Context) error {
	return v.removePods(ctx, v.OldEndpoint, func() ([]*pods.Pod, error) {
		all, err := v.listOldPods(ctx)
		if err != nil || !v.Adopt {
			return all, err
		}
		settings, err := v.settings()
		if err != nil {
			return nil, err
		}
		refused, err := v.refusedPods(ctx, settings, all)
		return slices.DeleteFunc(all, func(pod *pods.Pod) bool { return refused[pod.UID] == nil }), err
	})
}

// refusedPods returns, by UID, why a pod cannot be adopted.
func (m *Mover) refusedPods(ctx context.Context, settings *config.Config, all []*pods.Pod) (map[string]error, error) {
	ctx, cancel := m.bounded(ctx)
	defer cancel()
	bySandbox, err := m.Criserver.SurveyAdoption(ctx, settings)
	if err != nil {
		return nil, fmt.Errorf("find the pods that can be adopted: %w", err)
	}
	refused := map[string]error{}
	for _, pod := range all {
		reason := func(id string) {
			if bySandbox[id] != nil {
				refused[pod.UID] = bySandbox[id]
			}
		}
		for _, sandbox := range pod.Sandboxes {
			reason(sandbox.GetId())
		}
		// A container names its sandbox even if that is gone.
		for _, container := range pod.Containers {
			reason(container.GetPodSandboxId())
		}
	}
	return refused, nil
}

func (v *move) stopOurPods(ctx context.Context) error {
	// A pod that is half removed may have lost just what showed that criserver had started something in it.
	// It then holds only what cri-dockerd made, and can stay.
	touched := func(pod *pods.Pod) bool {
		return slices.ContainsFunc(pod.IDs(), func(id string) bool { return !slices.Contains(v.IDs, id) })
	}
	return v.removePods(ctx, v.Endpoint, func() ([]*pods.Pod, error) {
		all, err := v.listOurPods(ctx)
		return slices.DeleteFunc(all, func(pod *pods.Pod) bool { return v.keepsAdopted() && !touched(pod) }), err
	})
}

// removePods ends when choose returns none.
func (v *move) removePods(ctx context.Context, endpoint string, choose func() ([]*pods.Pod, error)) error {
	for round := 0; ; round++ {
		chosen, err := choose()
		if err != nil {
			return err
		}
		// cri-dockerd may go on listing a dead sandbox from its checkpoint.
		alive := slices.IndexFunc(chosen, func(pod *pods.Pod) bool { return pod.Ready() || len(pod.Running()) > 0 })
		switch {
		case len(chosen) == 0, round == removalRounds && alive < 0:
			return nil
		case round == removalRounds:
			return fmt.Errorf("pod %s runs again after its removal (stop the other client of %s)", chosen[alive].Name, endpoint)
		}
		for _, pod := range chosen {
			v.detail("%s%s", pod.Name, graceNote(pod))
		}
		if err := v.ask(endpoint, func(server pods.Server) error { return server.Remove(ctx, chosen, v.Timeout) }); err != nil {
			return err
		}
	}
}

func graceNote(pod *pods.Pod) string {
	if pod.Grace() == 0 {
		return ""
	}
	return fmt.Sprintf(", with up to %s to exit", pod.Grace())
}
