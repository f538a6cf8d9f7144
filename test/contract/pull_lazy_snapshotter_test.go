package contract

import (
	"bytes"
	"context"
	"errors"
	"maps"
	"os"
	"slices"
	"strings"
	"sync"

	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/containerd/containerd/v2/pkg/archive"
	"github.com/containerd/containerd/v2/pkg/archive/compression"
	"github.com/containerd/errdefs"

	"github.com/criserver/criserver/test/testbed"
)

// lazySnapshotter is an overlay snapshotter that, like stargz, provides the layers that it knows by itself. It
// follows containerd's docs/snapshotters/remote-snapshotter.md, but takes them from memory and not from the registry.
type lazySnapshotter struct {
	root string

	mu        sync.Mutex
	snapshots map[string]lazySnapshot
	// offered is keyed by a layer's digest, and labels by the chain ID for which Prepare got them.
	offered map[string][]byte
	labels  map[string]map[string]string
}

type lazySnapshot struct {
	snapshots.Info
	dir string
}

func newLazySnapshotter(root string) *lazySnapshotter {
	return &lazySnapshotter{root: root, snapshots: map[string]lazySnapshot{}, offered: map[string][]byte{}, labels: map[string]map[string]string{}}
}

func (s *lazySnapshotter) offer(layers []testbed.Layer) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, layer := range layers {
		s.offered[layer.Digest] = layer.Blob
	}
}

func (s *lazySnapshotter) labelsOf(chainID string) map[string]string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.labels[chainID]
}

func (s *lazySnapshotter) Prepare(ctx context.Context, key, parent string, opts ...snapshots.Opt) ([]mount.Mount, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	snapshot, err := s.create(snapshots.Info{Kind: snapshots.KindActive, Name: key, Parent: parent}, opts)
	if err != nil {
		return nil, err
	}
	target := snapshot.Labels["containerd.io/snapshot.ref"]
	s.labels[target] = snapshot.Labels
	blob, offered := s.offered[snapshot.Labels["containerd.io/snapshot/cri.layer-digest"]]
	if !offered || target == "" {
		return s.mounts(snapshot), nil
	}
	layer, err := compression.DecompressStream(bytes.NewReader(blob))
	if err != nil {
		return nil, err
	}
	defer layer.Close()
	if _, err := archive.Apply(ctx, snapshot.dir+"/fs", layer); err != nil {
		return nil, err
	}
	// containerd finds it by its label and its parent.
	snapshot.Kind = snapshots.KindCommitted
	s.snapshots[key] = snapshot
	return nil, errdefs.ErrAlreadyExists
}

func (s *lazySnapshotter) View(_ context.Context, key, parent string, opts ...snapshots.Opt) ([]mount.Mount, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	snapshot, err := s.create(snapshots.Info{Kind: snapshots.KindView, Name: key, Parent: parent}, opts)
	return s.mounts(snapshot), err
}

func (s *lazySnapshotter) create(info snapshots.Info, opts []snapshots.Opt) (lazySnapshot, error) {
	dir, err := os.MkdirTemp(s.root, "")
	if err != nil {
		return lazySnapshot{}, err
	}
	for _, opt := range opts {
		err = errors.Join(err, opt(&info))
	}
	s.snapshots[info.Name] = lazySnapshot{info, dir}
	return s.snapshots[info.Name], errors.Join(err, os.Mkdir(dir+"/fs", 0o755), os.Mkdir(dir+"/work", 0o700))
}

func (s *lazySnapshotter) mounts(snapshot lazySnapshot) []mount.Mount {
	var lower []string
	for parent := snapshot.Parent; parent != ""; parent = s.snapshots[parent].Parent {
		lower = append(lower, s.snapshots[parent].dir+"/fs")
	}
	switch upper := snapshot.dir + "/fs"; {
	case len(lower) == 0:
		return []mount.Mount{{Type: "bind", Source: upper, Options: []string{"rbind"}}}
	case snapshot.Kind == snapshots.KindView:
		return []mount.Mount{{Type: "overlay", Source: "overlay", Options: []string{"lowerdir=" + upper + ":" + strings.Join(lower, ":")}}}
	default:
		options := []string{"workdir=" + snapshot.dir + "/work", "upperdir=" + upper, "lowerdir=" + strings.Join(lower, ":")}
		return []mount.Mount{{Type: "overlay", Source: "overlay", Options: options}}
	}
}

func (s *lazySnapshotter) find(key string) (lazySnapshot, error) {
	snapshot, found := s.snapshots[key]
	if !found {
		return snapshot, errdefs.ErrNotFound
	}
	return snapshot, nil
}

func (s *lazySnapshotter) Mounts(_ context.Context, key string) ([]mount.Mount, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	snapshot, err := s.find(key)
	return s.mounts(snapshot), err
}

func (s *lazySnapshotter) Stat(_ context.Context, key string) (snapshots.Info, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	snapshot, err := s.find(key)
	return snapshot.Info, err
}

func (s *lazySnapshotter) Commit(_ context.Context, name, key string, _ ...snapshots.Opt) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	snapshot, err := s.find(key)
	if err != nil {
		return err
	}
	delete(s.snapshots, key)
	snapshot.Kind, snapshot.Name = snapshots.KindCommitted, name
	s.snapshots[name] = snapshot
	return nil
}

func (s *lazySnapshotter) Remove(_ context.Context, key string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	snapshot, err := s.find(key)
	if err != nil {
		return err
	}
	delete(s.snapshots, key)
	return os.RemoveAll(snapshot.dir)
}

// Walk ignores filters, which containerd applies again.
func (s *lazySnapshotter) Walk(ctx context.Context, visit snapshots.WalkFunc, _ ...string) error {
	s.mu.Lock()
	all := slices.Collect(maps.Values(s.snapshots))
	s.mu.Unlock()
	for _, snapshot := range all {
		if err := visit(ctx, snapshot.Info); err != nil {
			return err
		}
	}
	return nil
}

// Update keeps nothing, because containerd has the labels in its own records too.
func (s *lazySnapshotter) Update(ctx context.Context, info snapshots.Info, _ ...string) (snapshots.Info, error) {
	return s.Stat(ctx, info.Name)
}

func (s *lazySnapshotter) Usage(ctx context.Context, key string) (snapshots.Usage, error) {
	_, err := s.Stat(ctx, key)
	return snapshots.Usage{}, err
}

func (*lazySnapshotter) Close() error { return nil }
