package docker

import (
	"context"
	"sync"
	"time"

	"github.com/containerd/containerd/v2/core/images"
	"github.com/distribution/reference"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/host/containerdapi"
)

// imageRecords is a copy of the records of Docker's containerd image store, in which an image's ID is their target.
//
// With that store an inspect lists every record more than once (ImageInspect in moby's
// daemon/containerd/image_inspect.go). The copy says whether an earlier inspect still holds.
type imageRecords struct {
	watch *containerdapi.ImageWatch

	mu     sync.RWMutex
	byName map[string]imageRecord
	byID   map[string]*recordedImage
}

type imageRecord struct {
	id string
	// repository is empty if the name is not a reference.
	repository string
	pinned     bool
	updatedAt  time.Time
}

type recordedImage struct {
	names map[string]struct{}
	// changed is when we last saw one of its records come, change or go.
	changed time.Time
}

func newImageRecords(api *containerdapi.Client) *imageRecords {
	r := &imageRecords{byName: map[string]imageRecord{}, byID: map[string]*recordedImage{}}
	r.watch = api.WatchImages(r)
	return r
}

// Put implements containerdapi.ImageIndex.
func (r *imageRecords) Put(_ context.Context, image images.Image) error {
	record := imageRecord{id: image.Target.Digest.String(), pinned: image.Labels[backend.LabelPinned] == backend.Pinned, updatedAt: image.UpdatedAt}
	r.mu.Lock()
	defer r.mu.Unlock()
	if earlier := r.byName[image.Name]; earlier.id == record.id && earlier.pinned == record.pinned && earlier.updatedAt.Equal(record.updatedAt) {
		return nil
	}
	if named, err := reference.ParseNormalizedNamed(image.Name); err == nil {
		record.repository = named.Name()
	}
	r.remove(image.Name)
	r.byName[image.Name] = record
	if r.byID[record.id] == nil {
		r.byID[record.id] = &recordedImage{names: map[string]struct{}{}}
	}
	r.byID[record.id].names[image.Name], r.byID[record.id].changed = struct{}{}, time.Now()
	return nil
}

// Delete implements containerdapi.ImageIndex.
func (r *imageRecords) Delete(name string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.remove(name)
}

func (r *imageRecords) remove(name string) {
	record, found := r.byName[name]
	if !found {
		return
	}
	delete(r.byName, name)
	image := r.byID[record.id]
	delete(image.names, name)
	image.changed = time.Now()
	if len(image.names) == 0 {
		delete(r.byID, record.id)
	}
}

// resolve finds an ID or a full reference as dockerd does (resolveImage in moby's daemon/containerd/image.go).
// The ID is empty if there is no such image.
func (r *imageRecords) resolve(wanted reference.Reference) (id string, changed time.Time) {
	r.mu.RLock()
	defer r.mu.RUnlock()
	digested, hasDigest := wanted.(reference.Digested)
	if id = r.byName[wanted.String()].id; hasDigest {
		id = digested.Digest().String()
	}
	image := r.byID[id]
	if image == nil {
		return "", time.Time{}
	}
	named, hasName := wanted.(reference.Named)
	for name := range image.names {
		if !hasName || r.byName[name].repository == named.Name() {
			return id, image.changed
		}
	}
	return "", time.Time{}
}

// recall answers a lookup without dockerd if it can: with the last inspect of an image whose records have not
// changed since, or with absent. records may be nil.
func (b *Backend) recall(d *daemon, records *imageRecords, name string) (inspected *backend.Image, absent bool) {
	// Where dockerd does not name its containerd, the records may be another daemon's.
	if records == nil || d.info.Containerd == nil || d.info.Containerd.Address == "" {
		return nil, false
	}
	wanted, err := reference.ParseAnyReference(name)
	if named, hasName := wanted.(reference.Named); err != nil || hasName && reference.IsNameOnly(named) {
		// It may be the start of an ID.
		return nil, false
	}
	id, changed := records.resolve(wanted)
	if entry := b.images.get(id); id != "" && entry.inspectedAt.After(changed) {
		return entry.inspected, false
	}
	return nil, id == ""
}
