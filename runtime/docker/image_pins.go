package docker

import (
	"context"
	"fmt"

	imagesapi "github.com/containerd/containerd/api/services/images/v1"
	"google.golang.org/protobuf/types/known/fieldmaskpb"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
)

// pins are the pinned records of Docker's containerd image store: the image's ID for each name.
// The Engine API does not show a record's labels, and the classic store has none.
type pins map[string]string

func (p pins) holds(id string) bool {
	for _, pinned := range p {
		if pinned == id {
			return true
		}
	}
	return false
}

// inStore addresses a request to the containerd that holds Docker's images.
func (d *daemon) inStore(ctx context.Context) (_ context.Context, known bool) {
	if d.underlay == nil || !d.usesContainerdStore() {
		return ctx, false
	}
	return d.underlay.scope(ctx), true
}

func (d *daemon) readPins(ctx context.Context) (pins, error) {
	found := pins{}
	ctx, known := d.inStore(ctx)
	if !known {
		return found, nil
	}
	filter := fmt.Sprintf("labels.%q==%s", backend.LabelPinned, backend.Pinned)
	listed, err := imagesapi.NewImagesClient(d.underlay.conn).List(ctx, &imagesapi.ListImagesRequest{Filters: []string{filter}})
	if err != nil {
		// Pods work with a containerd that we cannot reach. But an image that was pinned must not seem free to collect.
		if d.hasPins.Load() {
			return nil, errclass.Unavailable.Errorf("read which images are pinned in Docker's containerd: %w", err)
		}
		return found, ctx.Err()
	}
	for _, record := range listed.GetImages() {
		found[record.GetName()] = record.GetTarget().GetDigest()
	}
	d.hasPins.Store(len(found) > 0)
	return found, nil
}

// pinAgain restores the label, which Docker's pull drops (createNewImage in containerd's client/pull.go).
func (d *daemon) pinAgain(ctx context.Context, name string) error {
	// Docker may have replaced the record just as the caller left.
	ctx, _ = d.inStore(context.WithoutCancel(ctx))
	records := imagesapi.NewImagesClient(d.underlay.conn)
	// The mask names one label, but a record without a target crashes containerd (plugins/services/images/helpers.go).
	found, err := records.Get(ctx, &imagesapi.GetImageRequest{Name: name})
	if record := found.GetImage(); record != nil {
		record.Labels = map[string]string{backend.LabelPinned: backend.Pinned}
		_, err = records.Update(ctx, &imagesapi.UpdateImageRequest{
			Image: record, UpdateMask: &fieldmaskpb.FieldMask{Paths: []string{"labels." + backend.LabelPinned}},
		})
	}
	if unlessAbsent(err) != nil {
		return fmt.Errorf("pin image %s again in Docker's containerd: %w", name, err)
	}
	return nil
}
