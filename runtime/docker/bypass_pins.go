package docker

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/host/containerdapi"
)

// pins are the pinned records of Docker's containerd image store: the image's ID for each name.
// The Engine API does not show a record's labels, and the classic store has none.
type pins map[string]string

func (p pins) holds(id string) bool { return slices.Contains(slices.Collect(maps.Values(p)), id) }

func (d *daemon) readPins(ctx context.Context) (pins, error) {
	found := pins{}
	if d.containerd == nil || !d.usesContainerdStore() {
		return found, nil
	}
	filter := fmt.Sprintf("labels.%q==%s", backend.LabelPinned, backend.Pinned)
	listed, err := d.containerd.ImageService().List(ctx, filter)
	if err != nil {
		// Pods work with a containerd that we cannot reach. But an image that was pinned must not seem free to collect.
		if d.hasPins.Load() {
			return nil, errclass.Unavailable.Errorf("read which images are pinned in Docker's containerd: %w", err)
		}
		return found, ctx.Err()
	}
	for _, record := range listed {
		found[record.Name] = record.Target.Digest.String()
	}
	d.hasPins.Store(len(found) > 0)
	return found, nil
}

// pinAgain restores the label, which Docker's pull drops (createNewImage in containerd's client/pull.go).
func (d *daemon) pinAgain(ctx context.Context, name string) error {
	// Go on even if the caller has left, because Docker may have replaced the record just before.
	ctx = context.WithoutCancel(ctx)
	// The update names one label, but one without a target crashes containerd (its plugins/services/images/helpers.go).
	record, err := d.containerd.ImageService().Get(ctx, name)
	if err == nil {
		record.Labels = map[string]string{backend.LabelPinned: backend.Pinned}
		_, err = d.containerd.ImageService().Update(ctx, record, "labels."+backend.LabelPinned)
	}
	if containerdapi.IgnoreNotFound(err) != nil {
		return fmt.Errorf("pin image %s again in Docker's containerd: %w", name, err)
	}
	return nil
}
