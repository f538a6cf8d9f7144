package migrate

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/cmd/criserver/internal/migrate/kubelet"
	"github.com/criserver/criserver/cmd/criserver/internal/migrate/node"
	"github.com/criserver/criserver/cmd/criserver/internal/migrate/pods"
)

const bootIDFile = "/proc/sys/kernel/random/boot_id"

// expectedPod is a pod that must run again, unless kubelet no longer wants it.
type expectedPod struct {
	UID        string              `json:"uid"`
	Name       string              `json:"name"`
	Containers []expectedContainer `json:"containers"`
	HadCgroup  bool                `json:"hadCgroup,omitempty"`
}

// expectedContainer must be started. A steady one must also not fail, since the move would be the likely cause.
type expectedContainer struct {
	Name   string `json:"name"`
	Steady bool   `json:"steady,omitempty"`
}

func (v *move) bootID() (string, error) {
	content, err := v.Files.Read(bootIDFile)
	if err != nil || content == nil {
		return "", err
	}
	return strings.TrimSpace(string(content.Data)), nil
}

// record notes the pods in the journal, which is saved before the next step.
func (v *move) record(all []*pods.Pod) (err error) {
	v.Pods, v.IDs = nil, nil
	for _, pod := range all {
		v.IDs = append(v.IDs, pod.IDs()...)
		var containers []expectedContainer
		for _, container := range pod.Running() {
			containers = append(containers, expectedContainer{Name: container.GetMetadata().GetName(), Steady: pod.Steady(container)})
		}
		if pod.Ready() && len(containers) > 0 {
			_, cgroup := kubelet.PodPaths(v.Files, v.Kubelet.Directory, pod.UID)
			v.Pods = append(v.Pods, expectedPod{UID: pod.UID, Name: pod.Name, Containers: containers, HadCgroup: cgroup != ""})
		}
	}
	v.Boot, err = v.bootID()
	return err
}

func (v *move) waitOnCriserver(ctx context.Context) error { return v.waitForPods(ctx, v.Endpoint) }
func (v *move) waitOnOldServer(ctx context.Context) error { return v.waitForPods(ctx, v.OldEndpoint) }

func (v *move) waitForPods(ctx context.Context, endpoint string) error {
	// After a reboot, kubelet is off if its unit is not enabled.
	if err := v.systemctl(ctx, "start", v.Kubelet.Unit); err != nil {
		return err
	}
	boot, err := v.bootID()
	if err != nil {
		return err
	}
	pending := slices.Clone(v.Pods)
	return v.await(ctx, func(ctx context.Context) error {
		if err := v.kubeletUses(ctx, endpoint); err != nil {
			return fmt.Errorf("%w (see journalctl -u %s)", err, v.Kubelet.Unit)
		}
		return v.ask(endpoint, func(server pods.Server) error {
			all, err := server.List(ctx)
			if err != nil {
				return err
			}
			var missing []string
			pending = slices.DeleteFunc(pending, func(expected expectedPod) bool {
				lack := lacks(ctx, server, all, expected)
				if lack == "" {
					v.detail("%s is up", expected.Name)
					return true
				}
				// A reboot takes the cgroups of wanted pods too.
				dir, cgroup := kubelet.PodPaths(v.Files, v.Kubelet.Directory, expected.UID)
				if dir == "" || cgroup == "" && expected.HadCgroup && boot == v.Boot {
					v.detail("%s has ended, or was deleted", expected.Name)
					return true
				}
				missing = append(missing, expected.Name+" "+lack)
				return false
			})
			if len(missing) > 0 {
				return fmt.Errorf("%s (see journalctl -u %s)", strings.Join(missing, "; "), v.Kubelet.Unit)
			}
			return nil
		})
	})
}

// kubeletUses matters most for adopted pods, which run whether or not kubelet does.
func (v *move) kubeletUses(ctx context.Context, endpoint string) error {
	k, _, err := v.findKubelet()
	switch {
	case err != nil:
		return err
	case k == nil:
		return errors.New("kubelet does not run")
	case !node.SameSocket(k.Endpoint, endpoint):
		return fmt.Errorf("kubelet uses %s, from %s", k.Endpoint, k.Origin)
	case k.HealthAddress == "":
		return nil
	}
	if err := v.KubeletHealthy(ctx, k.HealthAddress); err != nil {
		return fmt.Errorf("kubelet is not healthy: %w", err)
	}
	return nil
}

// lacks says what keeps a pod from counting as running, or "".
func lacks(ctx context.Context, server pods.Server, all []*pods.Pod, expected expectedPod) string {
	index := slices.IndexFunc(all, func(pod *pods.Pod) bool { return pod.UID == expected.UID })
	if index < 0 || !all[index].Ready() {
		return "has no ready sandbox"
	}
	for _, wanted := range expected.Containers {
		if !slices.ContainsFunc(all[index].Containers, func(container *runtimeapi.Container) bool {
			return container.GetMetadata().GetName() == wanted.Name && wanted.metBy(ctx, server, container)
		}) {
			return "does not run its container " + wanted.Name
		}
	}
	return ""
}

func (c expectedContainer) metBy(ctx context.Context, server pods.Server, container *runtimeapi.Container) bool {
	if container.GetState() != runtimeapi.ContainerState_CONTAINER_EXITED {
		return container.GetState() == runtimeapi.ContainerState_CONTAINER_RUNNING
	}
	if !c.Steady {
		return true
	}
	response, err := server.ContainerStatus(ctx, &runtimeapi.ContainerStatusRequest{ContainerId: container.GetId()})
	return err == nil && response.GetStatus().GetExitCode() == 0
}
