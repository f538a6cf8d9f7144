package containerd

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"

	containersapi "github.com/containerd/containerd/api/services/containers/v1"
	"github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/labels"
	"github.com/containerd/typeurl/v2"
	specs "github.com/opencontainers/runtime-spec/specs-go"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/host/containerdapi"
	"github.com/criserver/criserver/internal/spec/ocispec"
)

// CreatePause implements backend.Containers.
func (b *Backend) CreatePause(ctx context.Context, pause *backend.Pause) (string, error) {
	create, err := b.newCreation(ctx, &pause.Process, backend.RolePause)
	if err != nil {
		return "", err
	}
	spec, err := b.node.Pause(ctx, pause, sandboxed(create.runtime))
	if err != nil {
		return "", err
	}
	if err := create.commit(ctx, spec); err != nil {
		return "", err
	}
	return create.id, nil
}

// Create implements backend.Containers.
func (b *Backend) Create(ctx context.Context, request *backend.Container) (string, error) {
	return b.CreateEdited(ctx, request, func(*specs.Spec) error { return nil })
}

// CreateEdited implements backend.SpecEditor.
func (b *Backend) CreateEdited(ctx context.Context, request *backend.Container, edit func(*specs.Spec) error) (string, error) {
	create, err := b.newCreation(ctx, &request.Process, backend.RoleContainer)
	if err != nil {
		return "", err
	}
	config := request.Config
	create.flag(labelStdin, config.GetStdin())
	create.flag(labelStdinOnce, config.GetStdinOnce())
	if request.JoinID != "" {
		create.labels[labelJoin] = request.JoinID
	}
	if err := create.makeStreams(config.GetStdin(), config.GetTty()); err != nil {
		return "", err
	}
	mounts, err := create.provideMounts(ctx, request.Mounts, request.Layout.Volumes)
	if err != nil {
		return "", err
	}
	spec, err := b.node.Container(ctx, request, mounts)
	if err != nil {
		return "", err
	}
	if err := edit(spec); err != nil {
		return "", err
	}
	if err := create.commit(ctx, spec); err != nil {
		return "", err
	}
	return create.id, nil
}

// A creation is a container in the making.
type creation struct {
	*container
	backend *Backend
	request *backend.Process
	runtime backend.HandlerRuntime
	image   *manifest
	labels  map[string]string
	// afterRecord makes the snapshots of image volumes, once the record exists to hold them.
	afterRecord []func(context.Context) error
}

func (b *Backend) newCreation(ctx context.Context, request *backend.Process, role string) (*creation, error) {
	current, err := b.connected()
	if err != nil {
		return nil, err
	}
	runtime, err := b.runtimeOf(ctx, request.Pod)
	if err != nil {
		return nil, err
	}
	image, err := b.manifestByID(ctx, request.Image.ID)
	if err != nil {
		return nil, err
	}
	create := &creation{
		container: b.track(request.Ref), backend: b,
		request: request, runtime: runtime, image: image, labels: recordLabels(request.Labels),
	}
	if create.cached().task != nil {
		// These files are of an earlier pause container that failed: it shares its directory with the pod.
		create.forgetTask()
	}
	create.labels[backend.LabelOwner] = b.options.Owner
	create.labels[backend.LabelRole] = role
	create.flag(labelSandboxed, sandboxed(runtime))
	if runtime.Shim != "" {
		create.labels[labelShim] = runtime.Shim
	}
	// containerd's CRI plugin would adopt a container with this label, so it is set only while that is off.
	if b.options.LabelKind && !current.criPlugin {
		create.labels[labelKind] = map[string]string{backend.RolePause: "sandbox", backend.RoleContainer: "container"}[role]
	}
	return create, nil
}

// runtimeOf returns what runs a pod's containers. Where the core could only assume that, one of the pod's
// other containers knows: the releases that did not record it had no setting beyond these three.
func (b *Backend) runtimeOf(ctx context.Context, pod *backend.Pod) (backend.HandlerRuntime, error) {
	runtime := b.withDefaults(pod.Handler.Runtime)
	if !pod.RuntimeAssumed {
		return runtime, nil
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	filter := fmt.Sprintf("%s,labels.%q==%q", b.ownerFilter(), backend.LabelPodKey, pod.Key)
	var first *containersapi.ListContainerMessage
	stream, err := b.api.Records.ListStream(ctx, &containersapi.ListContainersRequest{Filters: []string{filter}})
	if err == nil {
		first, err = stream.Recv()
	}
	if errors.Is(err, io.EOF) {
		return backend.HandlerRuntime{Type: runtime.Type, Binary: runtime.Binary, Snapshotter: runtime.Snapshotter}, nil
	}
	other := first.GetContainer()
	return backend.HandlerRuntime{Type: other.GetRuntime().GetName(), Binary: runcOptionsOf(other).GetBinaryName(), Snapshotter: other.GetSnapshotter()},
		containerdapi.Failure("list the pod's containers", err)
}

// recordLabels leaves out the labels that containerd would act on, and those too long for it. The
// core keeps them all.
func recordLabels(requested map[string]string) map[string]string {
	kept := map[string]string{}
	maps.Copy(kept, requested)
	maps.DeleteFunc(kept, func(name, value string) bool {
		return strings.HasPrefix(name, "containerd.io/") || strings.HasPrefix(name, "io.cri-containerd") ||
			slices.Contains([]string{"", labelSandboxed, labelShim, labelStdin, labelStdinOnce, labelJoin}, name) || labels.Validate(name, value) != nil
	})
	return kept
}

func (m *creation) flag(label string, set bool) {
	if set {
		m.labels[label] = strconv.FormatBool(set)
	}
}

// commit writes the record before the snapshots that it names. The record then keeps them from the
// garbage collector, so no lease is needed, and whatever a crash leaves is removed with the record.
func (m *creation) commit(ctx context.Context, spec *specs.Spec) error {
	record := &containersapi.Container{
		ID:          m.id,
		Labels:      m.labels,
		Image:       ocispec.ImageName(m.request.Image),
		Runtime:     &containersapi.Container_Runtime{Name: m.runtime.Type},
		Snapshotter: m.runtime.Snapshotter,
		SnapshotKey: m.id,
	}
	err := labelForVirtualMachine(m.runtime.Type, spec)
	if err != nil {
		return err
	}
	if record.Spec, err = typeurl.MarshalAnyToProto(spec); err != nil {
		return fmt.Errorf("encode the OCI spec: %w", err)
	}
	options, err := shimOptions(m.runtime, m.request.Pod)
	if err != nil {
		return err
	}
	if options != nil {
		if record.Runtime.Options, err = typeurl.MarshalAnyToProto(options); err != nil {
			return fmt.Errorf("encode the runtime's options: %w", err)
		}
	}
	if _, err := m.backend.api.Records.Create(ctx, &containersapi.CreateContainerRequest{Container: record}); err != nil {
		return containerdapi.Failure("create the container in containerd", err)
	}
	layer := snapshotRequest{snapshotter: m.runtime.Snapshotter, key: m.id, image: m.image, writable: true}
	if uids, gids := ocispec.PodMappings(m.request.Pod); len(uids) > 0 {
		layer.options = append(layer.options, client.WithUserNSRemapperLabels(uids, gids))
	}
	rootfs, err := m.backend.makeSnapshot(ctx, layer)
	if err != nil {
		return err
	}
	for _, step := range m.afterRecord {
		if err := step(ctx); err != nil {
			return err
		}
	}
	m.updateCache(func(cached *cache) { cached.settings, cached.rootfs = newSettings(record, spec), rootfs })
	return nil
}

// hostRoot is the host's ID for the container's root.
func hostRoot(mappings []specs.LinuxIDMapping) uint32 {
	for _, mapping := range mappings {
		if mapping.ContainerID == 0 {
			return mapping.HostID
		}
	}
	return 0
}
