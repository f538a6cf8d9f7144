package containerd

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	containersapi "github.com/containerd/containerd/api/services/containers/v1"
	runcoptions "github.com/containerd/containerd/api/types/runc/options"
	"github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/labels"
	"github.com/containerd/typeurl/v2"
	specs "github.com/opencontainers/runtime-spec/specs-go"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/spec/ocispec"
)

// CreatePause implements backend.Backend.
func (b *Backend) CreatePause(ctx context.Context, pause *backend.Pause) (string, error) {
	making, err := b.begin(ctx, &pause.Process, backend.RolePause)
	if err != nil {
		return "", err
	}
	spec, err := b.node.Pause(ctx, pause, making.handler.sandboxed())
	if err != nil {
		return "", err
	}
	if err := making.commit(ctx, spec); err != nil {
		return "", err
	}
	return making.id, nil
}

// Create implements backend.Backend.
func (b *Backend) Create(ctx context.Context, request *backend.Container) (string, error) {
	return b.CreateEdited(ctx, request, func(*specs.Spec) error { return nil })
}

// CreateEdited implements backend.SpecEditor.
func (b *Backend) CreateEdited(ctx context.Context, request *backend.Container, edit func(*specs.Spec) error) (string, error) {
	making, err := b.begin(ctx, &request.Process, backend.RoleContainer)
	if err != nil {
		return "", err
	}
	config := request.Config
	making.flag(labelStdin, config.GetStdin())
	making.flag(labelStdinOnce, config.GetStdinOnce())
	if request.JoinID != "" {
		making.labels[labelJoin] = request.JoinID
	}
	if err := making.makeStreams(config.GetStdin(), config.GetTty()); err != nil {
		return "", err
	}
	mounts, err := making.provideMounts(ctx, request.Mounts, request.Layout.Volumes)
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
	if err := making.commit(ctx, spec); err != nil {
		return "", err
	}
	return making.id, nil
}

// A creation is a container in the making.
type creation struct {
	*container
	backend *Backend
	daemon  *connection
	request *backend.Process
	handler Handler
	image   *manifest
	labels  map[string]string
	// afterRecord makes the snapshots that the record refers to, and so keeps from collection.
	afterRecord []func(context.Context) error
}

func (b *Backend) begin(ctx context.Context, request *backend.Process, role string) (*creation, error) {
	daemon, err := b.daemon()
	if err != nil {
		return nil, err
	}
	handler, err := b.handler(request.Pod.Handler)
	if err != nil {
		return nil, err
	}
	image, err := b.manifestByID(ctx, daemon, request.Image.ID)
	if err != nil {
		return nil, err
	}
	making := &creation{
		container: b.track(request.Ref), backend: b, daemon: daemon,
		request: request, handler: handler, image: image, labels: recordLabels(request.Labels),
	}
	if making.snapshot().launch != nil {
		// A pod's directory outlives a pause container that failed.
		making.forgetTask()
	}
	making.labels[backend.LabelOwner] = b.options.Owner
	making.labels[backend.LabelRole] = role
	making.flag(labelSandboxed, handler.sandboxed())
	// The plugin would adopt a container with this label.
	if b.options.LabelKind && !daemon.criPlugin {
		making.labels[labelKind] = map[string]string{backend.RolePause: "sandbox", backend.RoleContainer: "container"}[role]
	}
	return making, nil
}

// recordLabels leaves out the labels that containerd would act on, and those too long for it. The
// core keeps them all.
func recordLabels(requested map[string]string) map[string]string {
	kept := map[string]string{}
	maps.Copy(kept, requested)
	maps.DeleteFunc(kept, func(name, value string) bool {
		return strings.HasPrefix(name, "containerd.io/") || strings.HasPrefix(name, "io.cri-containerd") ||
			slices.Contains([]string{"", labelSandboxed, labelStdin, labelStdinOnce, labelJoin}, name) || labels.Validate(name, value) != nil
	})
	return kept
}

func (m *creation) flag(label string, set bool) {
	if set {
		m.labels[label] = strconv.FormatBool(set)
	}
}

// commit writes the record before the snapshots that it names. That needs no lease, and whatever a
// crash leaves goes with the record.
func (m *creation) commit(ctx context.Context, spec *specs.Spec) error {
	record := &containersapi.Container{
		ID:          m.id,
		Labels:      m.labels,
		Image:       ocispec.ImageName(m.request.Image),
		Runtime:     &containersapi.Container_Runtime{Name: m.handler.Type},
		Snapshotter: m.handler.Snapshotter,
		SnapshotKey: m.id,
	}
	var err error
	if record.Spec, err = typeurl.MarshalAnyToProto(spec); err != nil {
		return fmt.Errorf("encode the OCI spec: %w", err)
	}
	uids, gids := ocispec.PodMappings(m.request.Pod)
	if m.handler.Type == runcShim {
		record.Runtime.Options, err = typeurl.MarshalAnyToProto(&runcoptions.Options{
			BinaryName:    m.handler.Binary,
			SystemdCgroup: m.request.Pod.CgroupDriver == backend.Systemd,
			IoUid:         hostRoot(uids),
			IoGid:         hostRoot(gids),
		})
		if err != nil {
			return fmt.Errorf("encode the runtime's options: %w", err)
		}
	}
	if _, err := m.daemon.records.Create(ctx, &containersapi.CreateContainerRequest{Container: record}); err != nil {
		return failure("create the container in containerd", err)
	}
	layer := snapshotRequest{snapshotter: m.handler.Snapshotter, key: m.id, image: m.image, writable: true}
	if len(uids) > 0 {
		layer.options = append(layer.options, client.WithUserNSRemapperLabels(uids, gids))
	}
	rootfs, err := m.backend.makeSnapshot(ctx, m.daemon, layer)
	if err != nil {
		return err
	}
	for _, step := range m.afterRecord {
		if err := step(ctx); err != nil {
			return err
		}
	}
	m.learn(func(k *knowledge) { k.plan, k.rootfs = newPlan(record, spec), rootfs })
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
