package runtime

import (
	"cmp"
	"slices"

	"github.com/distribution/reference"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
)

// imageName is the name that users see in a status. kubelet asks by ID, and passes the user's spelling beside it.
func imageName(asked *runtimeapi.ImageSpec, image *backend.Image) string {
	names := slices.Concat(image.RepoTags, image.RepoDigests)
	if named := askedName(asked); named != nil && slices.Contains(names, named.String()) {
		return named.String()
	}
	return cmp.Or(append(names, image.ID)...)
}

// imageRef is the digested reference, in the repository that the user named if the image has one there.
func imageRef(asked *runtimeapi.ImageSpec, image *backend.Image) string {
	if named := askedName(asked); named != nil {
		for _, digested := range image.RepoDigests {
			if other, err := reference.ParseNamed(digested); err == nil && other.Name() == named.Name() {
				return digested
			}
		}
	}
	return cmp.Or(slices.Concat(image.RepoDigests, []string{image.ID})...)
}

func askedName(asked *runtimeapi.ImageSpec) reference.Named {
	named, err := reference.ParseDockerRef(cmp.Or(asked.GetUserSpecifiedImage(), asked.GetImage()))
	if err != nil {
		return nil
	}
	return named
}
