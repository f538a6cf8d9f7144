package docker

import (
	"context"
	"fmt"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/host/containerdapi"
)

// syncRecords brings the records up to date for a lookup of name, or for a list if that is empty. They hold the
// pins, which the Engine API does not show. They are nil with the classic store, and without Docker's containerd.
func (d *daemon) syncRecords(ctx context.Context, name string) (_ *imageRecords, err error) {
	if d.records == nil || !d.usesContainerdStore() {
		return nil, nil
	}
	if name == "" {
		err = d.records.watch.Relist(ctx)
	} else {
		err = d.records.watch.Sync(ctx, name)
	}
	if err == nil {
		return d.records, nil
	}
	// Pods work with a containerd that we cannot reach. But an image that was pinned must not seem free to collect.
	if d.records.hasPins() {
		return nil, errclass.Unavailable.Errorf("read which images are pinned in Docker's containerd: %w", err)
	}
	return nil, ctx.Err()
}

func (r *imageRecords) hasPins() bool {
	r.mu.RLock()
	defer r.mu.RUnlock()
	for _, record := range r.byName {
		if record.pinned {
			return true
		}
	}
	return false
}

// pinsName reports whether the record of that name has the label. r may be nil.
func (r *imageRecords) pinsName(name string) bool {
	if r == nil {
		return false
	}
	r.mu.RLock()
	defer r.mu.RUnlock()
	return r.byName[name].pinned
}

// pinsImage reports whether any of an image's records has the label. r may be nil.
func (r *imageRecords) pinsImage(id string) bool {
	if r == nil {
		return false
	}
	r.mu.RLock()
	defer r.mu.RUnlock()
	if image := r.byID[id]; image != nil {
		for name := range image.names {
			if r.byName[name].pinned {
				return true
			}
		}
	}
	return false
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
