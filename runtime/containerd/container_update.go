package containerd

import (
	"context"
	"fmt"
	"slices"

	containersapi "github.com/containerd/containerd/api/services/containers/v1"
	tasksapi "github.com/containerd/containerd/api/services/tasks/v1"
	"github.com/containerd/typeurl/v2"
	"google.golang.org/protobuf/types/known/fieldmaskpb"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/host/containerdapi"
	"github.com/criserver/criserver/internal/spec/ocispec"
)

// Update implements backend.Containers. The record changes last, so that a refused update leaves it true.
func (b *Backend) Update(ctx context.Context, ref backend.Ref, wanted *runtimeapi.LinuxContainerResources) error {
	c, s, err := b.open(ctx, ref)
	if err != nil {
		return err
	}
	_, spec, err := b.record(ctx, c.id)
	if err != nil {
		return err
	}
	resources := spec.Linux.Resources
	oldPages := resources.HugepageLimits
	ocispec.SetResources(resources, wanted)

	// Without device rules, the runtime leaves those in force alone.
	limits := *resources
	limits.Devices = nil
	encoded, err := typeurl.MarshalAnyToProto(&limits)
	if err != nil {
		return fmt.Errorf("encode the resources: %w", err)
	}
	_, err = b.api.Tasks.Update(ctx, &tasksapi.UpdateTaskRequest{ContainerID: c.id, Resources: encoded})
	if containerdapi.IgnoreNotFound(err) != nil {
		return containerdapi.Failure("update the container's resources", err)
	}
	if err == nil && !s.sandboxed && !slices.Equal(oldPages, resources.HugepageLimits) {
		if err := limitHugePages(s, wanted.GetHugepageLimits()); err != nil {
			return err
		}
	}

	record := &containersapi.Container{ID: c.id}
	if record.Spec, err = typeurl.MarshalAnyToProto(spec); err != nil {
		return fmt.Errorf("encode the OCI spec: %w", err)
	}
	_, err = b.api.Records.Update(ctx, &containersapi.UpdateContainerRequest{Container: record, UpdateMask: &fieldmaskpb.FieldMask{Paths: []string{"spec"}}})
	return containerdapi.Failure("save the container's resources in containerd", err)
}
