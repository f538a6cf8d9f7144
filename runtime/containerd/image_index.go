package containerd

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/images"
	"github.com/distribution/reference"
	"github.com/opencontainers/go-digest"
	"github.com/sirupsen/logrus"
	"google.golang.org/grpc/codes"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/host/containerdapi"
)

// imageIndex is a copy of the daemon's image records, by each key that a lookup can have.
// A containerdapi.ImageWatch keeps it current.
type imageIndex struct {
	content content.Provider

	mu      sync.RWMutex
	records map[string]*imageRecord
	// These have only the records that can run here.
	byID, byAlias, byTarget recordSets
	// incomplete has the others, by target.
	incomplete recordSets
}

// An imageRecord is one name of an image. It never changes.
type imageRecord struct {
	images.Image
	// reference is nil if the name is an ID or other text.
	reference reference.Named
	// manifest is nil if the image is incomplete or for another platform.
	manifest *manifest
}

// A storedImage is the records that lead to one configuration, sorted by name.
type storedImage struct {
	*manifest
	records []*imageRecord
}

func newImageIndex(store content.Provider) *imageIndex {
	return &imageIndex{
		content: store, records: map[string]*imageRecord{},
		byID: recordSets{}, byAlias: recordSets{}, byTarget: recordSets{}, incomplete: recordSets{},
	}
}

// Put implements containerdapi.ImageIndex.
func (x *imageIndex) Put(ctx context.Context, image images.Image) error {
	record := &imageRecord{Image: image, manifest: x.manifestOfTarget(image.Target.Digest)}
	if earlier := x.record(image.Name); earlier != nil && earlier.manifest != nil && earlier.manifest == record.manifest && earlier.pinned() == record.pinned() {
		return nil
	}
	record.reference = parseName(image.Name)
	if record.manifest == nil {
		var err error
		record.manifest, err = readManifest(ctx, x.content, image.Target)
		if containerdapi.Code(err) == codes.Unavailable || err != nil && ctx.Err() != nil {
			return containerdapi.Failure("read image "+image.Name, err)
		}
		if err != nil {
			logrus.WithError(err).WithField("image", image.Name).Debug("Skipping an image that is incomplete or for another platform")
		}
	}
	x.mu.Lock()
	defer x.mu.Unlock()
	x.remove(image.Name)
	x.add(record)
	if record.manifest != nil {
		x.complete(record.manifest)
	}
	return nil
}

// complete gives a manifest to the other names of its target, which were read before the daemon had it.
func (x *imageIndex) complete(found *manifest) {
	for _, record := range slices.Clone(x.incomplete[found.target.Digest.String()]) {
		x.remove(record.Name)
		x.add(&imageRecord{Image: record.Image, reference: record.reference, manifest: found})
	}
}

// Delete implements containerdapi.ImageIndex.
func (x *imageIndex) Delete(name string) {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.remove(name)
}

func (x *imageIndex) add(record *imageRecord) {
	x.records[record.Name] = record
	if record.manifest == nil {
		x.incomplete.add(record.Target.Digest.String(), record)
		return
	}
	x.byID.add(record.manifest.id, record)
	x.byTarget.add(record.Target.Digest.String(), record)
	for _, alias := range record.aliases() {
		x.byAlias.add(alias, record)
	}
}

func (x *imageIndex) remove(name string) {
	record := x.records[name]
	delete(x.records, name)
	if record == nil {
		return
	}
	if record.manifest == nil {
		x.incomplete.remove(record.Target.Digest.String(), record)
		return
	}
	x.byID.remove(record.manifest.id, record)
	x.byTarget.remove(record.Target.Digest.String(), record)
	for _, alias := range record.aliases() {
		x.byAlias.remove(alias, record)
	}
}

func (x *imageIndex) record(name string) *imageRecord {
	x.mu.RLock()
	defer x.mu.RUnlock()
	return x.records[name]
}

func (x *imageIndex) manifestOfTarget(target digest.Digest) *manifest {
	x.mu.RLock()
	defer x.mu.RUnlock()
	if records := x.byTarget[target.String()]; len(records) > 0 {
		return records[0].manifest
	}
	return nil
}

// image returns nil for an ID that no record leads to.
func (x *imageIndex) image(id string) *storedImage {
	x.mu.RLock()
	defer x.mu.RUnlock()
	return x.stored(id)
}

// all returns the images that can run here, sorted by ID.
func (x *imageIndex) all() []*storedImage {
	x.mu.RLock()
	defer x.mu.RUnlock()
	var all []*storedImage
	for _, id := range slices.Sorted(maps.Keys(x.byID)) {
		all = append(all, x.stored(id))
	}
	return all
}

func (x *imageIndex) stored(id string) *storedImage {
	records := x.byID[id]
	if len(records) == 0 {
		return nil
	}
	return &storedImage{manifest: records[0].manifest, records: slices.Clone(records)}
}

func (r *imageRecord) pinned() bool { return r.Labels[backend.LabelPinned] == backend.Pinned }

// aliases allow for a name that was imported in a short form, and for a digest that is known only as the target of a tag.
func (r *imageRecord) aliases() []string {
	if r.reference == nil {
		return nil
	}
	return slices.Compact([]string{r.reference.String(), r.reference.Name() + "@" + r.Target.Digest.String()})
}

// recordSets has, for each key, one or more records sorted by name.
type recordSets map[string][]*imageRecord

func (s recordSets) add(key string, record *imageRecord) {
	at, _ := slices.BinarySearchFunc(s[key], record, func(a, b *imageRecord) int { return cmp.Compare(a.Name, b.Name) })
	s[key] = slices.Insert(s[key], at, record)
}

func (s recordSets) remove(key string, record *imageRecord) {
	s[key] = slices.DeleteFunc(s[key], func(other *imageRecord) bool { return other == record })
	if len(s[key]) == 0 {
		delete(s, key)
	}
}
