package cridockerd

import (
	"context"
	"path/filepath"
	"strings"

	"github.com/containerd/errdefs"
	"github.com/docker/docker/api/types/container"
	"github.com/docker/docker/api/types/mount"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/dockerinspect"
	"github.com/criserver/criserver/internal/spec"
	"github.com/criserver/criserver/proto/statev1"
)

// container gives the record the status that cri-dockerd reports (its core/container_status.go), so that kubelet sees no change.
func (r reader) container(ctx context.Context, podID string, inspected *container.InspectResponse) (*statev1.Container, error) {
	name, err := parseName(inspected.Name)
	if err != nil {
		return nil, err
	}
	config := inspected.Config
	stopSignal, err := spec.StopSignal(runtimeapi.Signal_SIGNAL_RUNTIME_DEFAULT, config.StopSignal)
	if err != nil {
		return nil, err
	}
	record := &statev1.Container{
		Key: inspected.ID, Id: inspected.ID, PodKey: podID, PodId: podID, Adopted: true, CreatedAt: nanoseconds(inspected.Created),
		Metadata: &runtimeapi.ContainerMetadata{Name: name.container, Attempt: name.attempt},
		Image:    &runtimeapi.ImageSpec{Image: config.Image}, ImageId: inspected.Image,
		Mounts: bindMounts(inspected.Mounts), Resources: resources(inspected.HostConfig),
		StopSignal: int32(stopSignal), Tty: config.Tty, Stdin: config.OpenStdin,
	}
	record.Labels, record.Annotations = splitLabels(config.Labels)
	if path := config.Labels[LabelLogPath]; filepath.IsAbs(path) {
		record.LogDirectory, record.LogPath = filepath.Dir(path), filepath.Base(path)
		if inspected.HostConfig.LogConfig.Type == "json-file" {
			record.LogTarget = dockerinspect.JSONLog(r.dataRoot, inspected.ID)
		}
	}
	setState(record, inspected.State)
	return record, r.nameImage(ctx, record)
}

func setState(record *statev1.Container, state *container.State) {
	record.StartedAt = nanoseconds(state.StartedAt)
	finishedAt := nanoseconds(state.FinishedAt)
	switch {
	case state.Running:
		record.Phase, record.Pid = statev1.Container_RUNNING, int64(state.Pid)
		return
	case finishedAt == 0 && state.ExitCode == 0:
		record.Phase = statev1.Container_CREATED
		return
	case finishedAt == 0:
		record.Reason, record.StartedAt, finishedAt = "ContainerCannotRun", record.GetCreatedAt(), record.GetCreatedAt()
	case state.OOMKilled:
		record.Reason = "OOMKilled"
	case state.ExitCode == 0:
		record.Reason = "Completed"
	default:
		record.Reason = "Error"
	}
	record.Phase, record.FinishedAt = statev1.Container_EXITED, finishedAt
	record.ExitCode, record.Message = int32(state.ExitCode), strings.ToValidUTF8(state.Error, "\uFFFD")
}

// nameImage spells the image as cri-dockerd does, because kubelet publishes both names in the pod's status.
func (r reader) nameImage(ctx context.Context, record *statev1.Container) error {
	image, err := r.api.ImageInspect(ctx, record.GetImageId())
	if err != nil && !errdefs.IsNotFound(err) {
		return inspectError("image "+record.GetImageId(), err)
	}
	record.ImageName, record.ImageRef = record.GetImage().GetImage(), "docker://"+record.GetImageId()
	if len(image.RepoTags) > 0 {
		record.ImageName = image.RepoTags[0]
	}
	if len(image.RepoDigests) > 0 {
		record.ImageRef = "docker-pullable://" + image.RepoDigests[0]
	}
	return nil
}

var propagations = map[mount.Propagation]runtimeapi.MountPropagation{
	mount.PropagationRShared: runtimeapi.MountPropagation_PROPAGATION_BIDIRECTIONAL,
	mount.PropagationRSlave:  runtimeapi.MountPropagation_PROPAGATION_HOST_TO_CONTAINER,
}

// bindMounts leaves out the image's volumes, which no request asked for. kubelet finds the termination log among the rest.
func bindMounts(points []container.MountPoint) []*runtimeapi.Mount {
	var mounts []*runtimeapi.Mount
	for _, point := range points {
		if point.Type == mount.TypeBind {
			mounts = append(mounts, &runtimeapi.Mount{
				HostPath: point.Source, ContainerPath: point.Destination, Readonly: !point.RW, Propagation: propagations[point.Propagation],
			})
		}
	}
	return mounts
}

func resources(host *container.HostConfig) *runtimeapi.LinuxContainerResources {
	return &runtimeapi.LinuxContainerResources{
		CpuPeriod: host.CPUPeriod, CpuQuota: host.CPUQuota, CpuShares: host.CPUShares, CpusetCpus: host.CpusetCpus, CpusetMems: host.CpusetMems,
		MemoryLimitInBytes: host.Memory, MemorySwapLimitInBytes: host.MemorySwap, OomScoreAdj: int64(host.OomScoreAdj),
	}
}

// nanoseconds returns zero for Docker's "never".
func nanoseconds(text string) int64 {
	if parsed := dockerinspect.Time(text); !parsed.IsZero() {
		return parsed.UnixNano()
	}
	return 0
}
