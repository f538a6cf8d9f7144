package spec

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/spec/validate"
)

// startable checks what the image may have added to a request. runc would fail on each of these and
// quote it whole; see [validate.Path] for why it must not.
func startable(program string, config *runtimeapi.ContainerConfig, image ocispec.ImageConfig) error {
	for _, variable := range Env(config, image, "") {
		if strings.ContainsRune(variable, 0) {
			name, _, _ := strings.Cut(variable, "=")
			return errclass.Invalid.Errorf("the image's variable %.256q holds a NUL byte, which no process can be given", name)
		}
	}
	directory := "working_dir"
	if config.GetWorkingDir() == "" {
		directory = "working_dir (the image's WORKDIR)"
	}
	return cmp.Or(
		validate.Path("command: the program's path", program),
		validate.Path(directory, WorkingDir(config, image)),
		validate.Path("the image's VOLUME", slices.Sorted(maps.Keys(image.Volumes))...),
	)
}
