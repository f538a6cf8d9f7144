package containerd

import (
	"slices"
	"strings"

	"github.com/containerd/containerd/v2/core/images"
	"github.com/distribution/reference"

	"github.com/criserver/criserver/internal/errclass"
)

func findImage(stored map[string]*storedImage, name string) (*storedImage, error) {
	if image := stored[name]; image != nil {
		return image, nil
	}
	if wanted := parseName(name); wanted != nil {
		if image := findNamed(stored, wanted); image != nil {
			return image, nil
		}
	}
	var found *storedImage
	if prefix := strings.TrimPrefix(name, "sha256:"); prefix != "" {
		for id, image := range stored {
			if !strings.HasPrefix(id, "sha256:"+prefix) {
				continue
			}
			if found != nil {
				return nil, errclass.Invalid.Errorf("more than one image has an ID that starts with %s", prefix)
			}
			found = image
		}
	}
	if found == nil {
		return nil, errclass.NotFound.Errorf("image %s is not on this node", name)
	}
	return found, nil
}

// findNamed prefers a record of exactly that name. It then allows for names that were imported in a
// short form, and for a digest that is known only as the target of a tag.
func findNamed(stored map[string]*storedImage, wanted reference.Named) *storedImage {
	text := wanted.String()
	for _, image := range stored {
		if slices.ContainsFunc(image.records, func(record images.Image) bool { return record.Name == text }) {
			return image
		}
	}
	for _, image := range stored {
		for _, record := range image.records {
			name := parseName(record.Name)
			if name != nil && (name.String() == text || name.Name()+"@"+record.Target.Digest.String() == text) {
				return image
			}
		}
	}
	return nil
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
