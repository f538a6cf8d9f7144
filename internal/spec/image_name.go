package spec

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	"github.com/distribution/reference"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
)

// imageName is the name that users see in a status: the one that was asked for, while the image has it.
func imageName(asked *runtimeapi.ImageSpec, image *backend.Image) string {
	wanted := askedNames(asked)
	names := slices.Concat(image.RepoTags, image.RepoDigests)
	return cmp.Or(ownName(wanted, image), inRepository(wanted, names), cmp.Or(names...), image.ID)
}

// imageRef is the digested reference that was asked for, or that the tag asked for stands for. One
// image can have several in one repository, since manifests that differ may share a configuration.
func imageRef(asked *runtimeapi.ImageSpec, image *backend.Image) string {
	wanted := askedNames(asked)
	name := ownName(wanted, image)
	if strings.Contains(name, "@") {
		return name
	}
	if len(image.RepoDigests) == 0 {
		return image.ID // No registry is known to have it.
	}
	return cmp.Or(image.TagDigests[name], inRepository(wanted, image.RepoDigests), image.RepoDigests[0])
}

// askedNames has the user's spelling first: kubelet asks by ID, and passes that beside it. Of a tag with a digest, the digest is left.
func askedNames(asked *runtimeapi.ImageSpec) []reference.Named {
	var names []reference.Named
	for _, text := range []string{asked.GetUserSpecifiedImage(), asked.GetImage()} {
		if named, err := reference.ParseDockerRef(text); err == nil {
			names = append(names, named)
		}
	}
	return names
}

// ownName returns the first of the wanted names that leads to the image. A tag may have moved on since kubelet looked.
func ownName(wanted []reference.Named, image *backend.Image) string {
	own := slices.AppendSeq(slices.Concat(image.RepoTags, image.RepoDigests), maps.Values(image.TagDigests))
	for _, named := range wanted {
		if slices.Contains(own, named.String()) {
			return named.String()
		}
	}
	return ""
}

// inRepository returns the first of the names that is in a wanted name's repository.
func inRepository(wanted []reference.Named, names []string) string {
	for _, named := range wanted {
		for _, name := range names {
			if other, err := reference.ParseNamed(name); err == nil && other.Name() == named.Name() {
				return name
			}
		}
	}
	return ""
}
