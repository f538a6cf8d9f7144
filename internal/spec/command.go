package spec

import (
	"bytes"
	"cmp"
	"path"
	"slices"
	"strings"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/errclass"
)

const defaultPath = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

// Args follows Kubernetes: command replaces the image's entrypoint and its arguments, args only the arguments.
// It refuses a process that no runtime could start.
func Args(config *runtimeapi.ContainerConfig, image ocispec.ImageConfig) ([]string, error) {
	command, args := config.GetCommand(), config.GetArgs()
	if len(command) == 0 {
		// Dockerfiles clear an inherited entrypoint with [""].
		if !slices.Equal(image.Entrypoint, []string{""}) {
			command = image.Entrypoint
		}
		if len(args) == 0 {
			args = image.Cmd
		}
	}
	merged := slices.Concat(command, args)
	if len(merged) == 0 || merged[0] == "" {
		return nil, errclass.Invalid.Errorf("command is empty, and the image has none")
	}
	return merged, startable(merged[0], config, image)
}

// Env returns each variable once. The request beats the image, and the image beats the defaults.
// Each byte that is not UTF-8 becomes U+FFFD, as it would in the JSON that either daemon is sent.
func Env(config *runtimeapi.ContainerConfig, image ocispec.ImageConfig, hostname string) []string {
	layers := []string{defaultPath, "HOSTNAME=" + hostname}
	if config.GetTty() {
		layers = append(layers, "TERM=xterm")
	}
	// A name with no = in the image unsets a default, in Docker and containerd alike.
	layers = slices.DeleteFunc(layers, func(entry string) bool {
		name, _, _ := strings.Cut(entry, "=")
		return slices.Contains(image.Env, name)
	})
	layers = append(layers, image.Env...)
	for _, env := range config.GetEnvs() {
		layers = append(layers, env.GetKey()+"="+string(bytes.Runes(env.GetValue())))
	}

	var merged []string
	position := map[string]int{}
	for _, entry := range layers {
		name, _, hasValue := strings.Cut(entry, "=")
		if at, seen := position[name]; seen && hasValue {
			merged[at] = entry
		} else if hasValue && name != "" {
			position[name] = len(merged)
			merged = append(merged, entry)
		}
	}
	return merged
}

// WorkingDir returns the request's directory, else the image's, else the root.
func WorkingDir(config *runtimeapi.ContainerConfig, image ocispec.ImageConfig) string {
	return path.Join("/", cmp.Or(config.GetWorkingDir(), image.WorkingDir))
}
