package containerd

import (
	"context"
	"strings"

	"github.com/distribution/reference"
	"github.com/opencontainers/go-digest"

	"github.com/criserver/criserver/internal/errclass"
)

// findImage sees every change to the daemon's images that was finished before the call.
func (b *Backend) findImage(ctx context.Context, name string) (*storedImage, error) {
	if err := b.imageWatch.Sync(ctx, name); err != nil {
		return nil, err
	}
	// What the image lacked may have come since, with no event for its record.
	if record := b.images.record(name); record != nil && record.manifest == nil {
		if err := b.imageWatch.Reread(ctx, name); err != nil {
			return nil, err
		}
	}
	return b.images.find(name)
}

func (x *imageIndex) find(name string) (*storedImage, error) {
	wanted := parseName(name)
	x.mu.RLock()
	defer x.mu.RUnlock()
	if image := x.stored(name); image != nil {
		return image, nil
	}
	if wanted != nil {
		if record := x.findNamed(wanted.String()); record != nil {
			return x.stored(record.manifest.id), nil
		}
	}
	id, err := x.completeID(strings.TrimPrefix(name, "sha256:"))
	if err != nil {
		return nil, err
	}
	if id == "" {
		return nil, errclass.NotFound.Errorf("image %s is not on this node", name)
	}
	return x.stored(id), nil
}

// findNamed prefers a record of exactly that name.
func (x *imageIndex) findNamed(name string) *imageRecord {
	if record := x.records[name]; record != nil && record.manifest != nil {
		return record
	}
	if records := x.byAlias[name]; len(records) > 0 {
		return records[0]
	}
	return nil
}

// completeID returns the ID that starts with some hex digits, or "". Only a part of an ID, which kubelet never sends, costs a scan.
func (x *imageIndex) completeID(digits string) (found string, _ error) {
	if digits == "" || strings.Trim(digits, "0123456789abcdef") != "" {
		return "", nil
	}
	prefix := "sha256:" + digits
	if x.byID[prefix] != nil {
		return prefix, nil
	}
	if len(digits) >= 2*digest.SHA256.Size() {
		return "", nil
	}
	for id := range x.byID {
		if !strings.HasPrefix(id, prefix) {
			continue
		}
		if found != "" {
			return "", errclass.Invalid.Errorf("more than one image has an ID that starts with %s", digits)
		}
		found = id
	}
	return found, nil
}

// parseName returns a full reference with either a tag or a digest, or nil for an ID or other text.
func parseName(name string) reference.Named {
	if strings.HasPrefix(name, "sha256:") {
		return nil
	}
	named, err := reference.ParseDockerRef(name)
	if err != nil {
		return nil
	}
	return named
}
