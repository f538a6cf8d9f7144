package containerd

import (
	"context"
	"fmt"
	"slices"
	"strconv"

	containersapi "github.com/containerd/containerd/api/services/containers/v1"
	tasksapi "github.com/containerd/containerd/api/services/tasks/v1"
	"github.com/containerd/typeurl/v2"
	specs "github.com/opencontainers/runtime-spec/specs-go"
	"google.golang.org/protobuf/types/known/fieldmaskpb"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/host/cgroup"
)

// Update implements backend.Backend. The record changes last, so that a refused update leaves it true.
func (b *Backend) Update(ctx context.Context, ref backend.Ref, wanted *runtimeapi.LinuxContainerResources) error {
	daemon, c, p, err := b.open(ctx, ref)
	if err != nil {
		return err
	}
	_, spec, err := b.record(ctx, daemon, c.id)
	if err != nil {
		return err
	}
	resources := spec.Linux.Resources
	oldPages := resources.HugepageLimits
	b.node.SetResources(resources, wanted)

	// Without device rules, the runtime leaves those in force alone.
	limits := *resources
	limits.Devices = nil
	encoded, err := typeurl.MarshalAnyToProto(&limits)
	if err != nil {
		return fmt.Errorf("encode the resources: %w", err)
	}
	_, err = daemon.tasks.Update(ctx, &tasksapi.UpdateTaskRequest{ContainerID: c.id, Resources: encoded})
	if unlessAbsent(err) != nil {
		return failure("update the container's resources", err)
	}
	if err == nil && !p.sandboxed && !slices.Equal(oldPages, resources.HugepageLimits) {
		if err := limitHugePages(p.cgroupsPath, resources.HugepageLimits); err != nil {
			return err
		}
	}

	record := &containersapi.Container{ID: c.id}
	if record.Spec, err = typeurl.MarshalAnyToProto(spec); err != nil {
		return fmt.Errorf("encode the OCI spec: %w", err)
	}
	_, err = daemon.records.Update(ctx, &containersapi.UpdateContainerRequest{Container: record, UpdateMask: &fieldmaskpb.FieldMask{Paths: []string{"spec"}}})
	return failure("save the container's resources in containerd", err)
}

// limitHugePages does what runc's update leaves out.
func limitHugePages(cgroupsPath string, limits []specs.LinuxHugepageLimit) error {
	resolved, _ := cgroupPath(cgroupsPath)
	suffix := ".limit_in_bytes"
	if cgroup.Unified() {
		suffix = ".max"
	}
	for _, pages := range limits {
		group, value := cgroup.At(resolved), strconv.FormatUint(pages.Limit, 10)
		if err := group.Write("hugetlb", "hugetlb."+pages.Pagesize+suffix, value); err != nil {
			return fmt.Errorf("limit the container's %s pages: %w", pages.Pagesize, err)
		}
		// Older kernels do not limit reservations.
		_ = group.Write("hugetlb", "hugetlb."+pages.Pagesize+".rsvd"+suffix, value)
	}
	return nil
}
