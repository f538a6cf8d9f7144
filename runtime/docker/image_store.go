package docker

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/distribution/reference"
	"github.com/docker/docker/api/types/image"
	"github.com/sirupsen/logrus"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
)

// Image finds an image.
func (b *Backend) Image(ctx context.Context, name string) (*backend.Image, error) {
	d, err := b.daemon()
	if err != nil {
		return nil, err
	}
	records, err := d.syncRecords(ctx, name)
	if err != nil {
		return nil, err
	}
	found, absent := b.recall(d, records, name)
	if absent {
		return nil, errclass.NotFound.Errorf("image %s is not on this node", name)
	}
	if found == nil {
		if found, err = b.inspectImage(ctx, d, name); err != nil {
			return nil, err
		}
	}
	if b.images.hides(found) {
		return nil, errclass.NotFound.Errorf("image %s was removed", name)
	}
	current := *found
	current.Pinned, current.TagDigests = records.pinsImage(found.ID), b.images.get(found.ID).tagDigests
	return &current, nil
}

func (b *Backend) inspectImage(ctx context.Context, d *daemon, name string) (*backend.Image, error) {
	asked := time.Now()
	inspect := func() (image.InspectResponse, error) { return d.api.ImageInspect(ctx, name) }
	inspected, err := ask(d, "image_inspect", inspect)
	// The containerd store says this of an image that is removed during the inspect (errInconsistentData
	// in moby's daemon/containerd/image.go).
	if errclass.Mentions(err, "data changed during operation") {
		inspected, err = ask(d, "image_inspect", inspect)
	}
	if err != nil {
		return nil, err
	}
	if inspected.ID == "" {
		return nil, fmt.Errorf("the daemon's description of image %s has no ID", name)
	}
	// kubelet takes a size of zero for an error, and an image without layers has one.
	found := &backend.Image{ID: inspected.ID, Size: uint64(max(inspected.Size, 1)), Layers: backend.ChainIDs(inspected.RootFS.Layers)}
	found.RepoTags, found.RepoDigests = qualifyNames(inspected.RepoTags, inspected.RepoDigests)
	if inspected.Config != nil {
		found.Config = inspected.Config.ImageConfig
	}
	b.images.edit(found.ID, func(entry *imageEntry) { entry.inspected, entry.inspectedAt = found, asked })
	return found, nil
}

// Images lists every image once. It inspects only those that it has not seen before.
func (b *Backend) Images(ctx context.Context) ([]*backend.Image, error) {
	d, err := b.daemon()
	if err != nil {
		return nil, err
	}
	summaries, err := ask(d, "image_list", func() ([]image.Summary, error) { return d.api.ImageList(ctx, image.ListOptions{}) })
	if err != nil {
		return nil, err
	}
	records, err := d.syncRecords(ctx, "")
	if err != nil {
		return nil, err
	}
	var images []*backend.Image
	listed := map[string]bool{}
	for _, summary := range summaries {
		if listed[summary.ID] {
			continue
		}
		listed[summary.ID] = true
		inspected := b.images.get(summary.ID).inspected
		if inspected == nil {
			if inspected, err = b.inspectImage(ctx, d, summary.ID); errors.Is(err, errclass.NotFound) {
				continue
			} else if err != nil {
				return nil, err
			}
		}
		current := *inspected
		current.Pinned = records.pinsImage(summary.ID)
		current.RepoTags, current.RepoDigests = qualifyNames(summary.RepoTags, summary.RepoDigests, d.impliedDigests(&summary))
		if !b.images.hides(&current) {
			images = append(images, &current)
		}
	}
	b.images.forget(func(id string) bool { return !listed[id] })
	return images, nil
}

// impliedDigests are the digests that the containerd store shows on an inspect. Its list has them for
// one name only (singlePlatformImage in moby's daemon/containerd/image_list.go).
func (d *daemon) impliedDigests(summary *image.Summary) []string {
	if !d.usesContainerdStore() {
		return nil
	}
	var digests []string
	for _, name := range summary.RepoTags {
		if named, err := reference.ParseNormalizedNamed(name); err == nil {
			digests = append(digests, named.Name()+"@"+summary.ID)
		}
	}
	return digests
}

// qualifyNames sorts names by their form, since Docker lists some digests as tags, and drops its "<none>".
func qualifyNames(lists ...[]string) (tags, digests []string) {
	for _, name := range slices.Concat(lists...) {
		named, err := reference.ParseNormalizedNamed(name)
		if err != nil {
			continue
		}
		switch form := named.(type) {
		case reference.Digested:
			digests = append(digests, named.Name()+"@"+form.Digest().String())
		case reference.Tagged:
			tags = append(tags, named.String())
		}
	}
	slices.Sort(tags)
	slices.Sort(digests)
	return slices.Compact(tags), slices.Compact(digests)
}

// RemoveImage removes an image with all its names. Docker keeps one that a running container uses:
// that loses its names and is hidden now, and goes with the last such container.
func (b *Backend) RemoveImage(ctx context.Context, id string) error {
	d, err := b.daemon()
	if err != nil {
		return err
	}
	// Of two removals at once, Docker answers one "not found" while the image is still there (ImageDelete in
	// moby's daemon/containerd/image_delete.go). So callers share one removal, which goes on even if they leave.
	shared := d.removals.DoChan(id, func() (any, error) { return nil, b.removeOrHide(context.WithoutCancel(ctx), d, id) })
	select {
	case result := <-shared:
		return result.Err
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (b *Backend) removeOrHide(ctx context.Context, d *daemon, id string) error {
	if err := d.removeImage(ctx, id, true); !errors.Is(err, errclass.WrongState) {
		if err == nil {
			b.images.forget(func(other string) bool { return other == id })
		}
		return err
	}
	inUse, err := b.inspectImage(ctx, d, id)
	if err != nil {
		return errclass.NotFound.Ignore(err)
	}
	for _, name := range slices.Concat(inUse.RepoTags, inUse.RepoDigests) {
		// In the containerd store, a digest that went with its tag still leads to the nameless image.
		if err := errclass.WrongState.Ignore(d.removeImage(ctx, name, true)); err != nil {
			return err
		}
	}
	if inUse, err = b.inspectImage(ctx, d, id); err != nil {
		return errclass.NotFound.Ignore(err)
	}
	if names := slices.Concat(inUse.RepoTags, inUse.RepoDigests); len(names) > 0 {
		return errclass.WrongState.Errorf("a running container uses image %s, and Docker keeps its name %s", id, names[0])
	}
	b.images.edit(inUse.ID, func(entry *imageEntry) { entry.removed = true })
	return nil
}

// finishRemoval deletes a hidden image, unless another container still uses it.
func (b *Backend) finishRemoval(ctx context.Context, d *daemon, id string) {
	if !b.images.get(id).removed {
		return
	}
	found, err := b.inspectImage(ctx, d, id)
	if err != nil || !b.images.hides(found) {
		return
	}
	if err := d.removeImage(ctx, id, false); err != nil {
		logrus.WithError(err).WithField("image", id).Debug("A removed image stays on disk for now")
		return
	}
	b.images.forget(func(other string) bool { return other == id })
}

func (d *daemon) removeImage(ctx context.Context, name string, force bool) error {
	_, err := ask(d, "image_remove", func() ([]image.DeleteResponse, error) {
		return d.api.ImageRemove(ctx, name, image.RemoveOptions{Force: force, PruneChildren: true})
	})
	return errclass.NotFound.Ignore(err)
}
