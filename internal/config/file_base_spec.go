package config

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"slices"
	"strings"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"go.yaml.in/yaml/v3"

	"github.com/criserver/criserver/internal/jsonline"
)

var rlimitNames = strings.Fields("AS CORE CPU DATA FSIZE LOCKS MEMLOCK MSGQUEUE NICE NOFILE NPROC RSS RTPRIO RTTIME SIGPENDING STACK")

// BaseSpec returns the content of BaseRuntimeSpec as it was when the configuration was loaded, or nil.
func (h Handler) BaseSpec() *specs.Spec { return h.baseSpec }

func (h *Handler) decodeBaseSpec(node *yaml.Node) error {
	err := decodeScalar(&h.BaseRuntimeSpec, optional(parseAbsolute))(node)
	if err == nil && h.BaseRuntimeSpec != "" {
		h.baseSpec, err = readBaseSpec(h.BaseRuntimeSpec)
	}
	return err
}

func readBaseSpec(name string) (*specs.Spec, error) {
	// A FIFO would hold up the start or the reload for ever.
	if info, err := os.Stat(name); err == nil && !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s is not a regular file", name)
	}
	content, err := os.ReadFile(name)
	if err != nil {
		return nil, err
	}
	content = bytes.TrimPrefix(content, []byte("\ufeff"))
	if bytes.IndexByte(content, 0) >= 0 {
		return nil, fmt.Errorf("%s is not UTF-8 text (save it as that, and not as UTF-16)", name)
	}
	var spec *specs.Spec
	decoder := json.NewDecoder(bytes.NewReader(content))
	decoder.DisallowUnknownFields()
	if err = decoder.Decode(&spec); errors.Is(err, io.EOF) || err == nil && spec == nil {
		err = errors.New("it is empty")
	} else if _, rest := decoder.Token(); err == nil && !errors.Is(rest, io.EOF) {
		err = errors.New("there is more after its closing brace")
	}
	if line, found := jsonline.Of(content, err); found {
		err = fmt.Errorf("line %d: %w", line, err)
	}
	if err != nil {
		return nil, fmt.Errorf("%s is not an OCI spec as `ctr oci spec` prints it: %w", name, err)
	}
	if err := cmp.Or(checkProcess(spec.Process), checkMounts(spec.Mounts), checkHooks(spec.Hooks), checkSeccomp(spec.Linux)); err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	return spec, nil
}

// The checks below refuse what would fail every container's start, or silently do nothing.

func checkProcess(process *specs.Process) error {
	if process == nil {
		return nil
	}
	seen := map[string]bool{}
	for _, limit := range process.Rlimits {
		switch name, prefixed := strings.CutPrefix(limit.Type, "RLIMIT_"); {
		case !prefixed || !slices.Contains(rlimitNames, name):
			return fmt.Errorf("process.rlimits: %q is not a limit, such as RLIMIT_NOFILE", limit.Type)
		case seen[name]:
			return fmt.Errorf("process.rlimits: %s is given twice", limit.Type)
		case limit.Soft > limit.Hard:
			return fmt.Errorf("process.rlimits: the soft limit of %s is above its hard limit", limit.Type)
		default:
			seen[name] = true
		}
	}
	for i, variable := range process.Env {
		if strings.Index(variable, "=") < 1 {
			return fmt.Errorf("process.env: entry %d is not NAME=VALUE", i+1) // Its text may be a secret.
		}
	}
	return nil
}

func checkMounts(mounts []specs.Mount) error {
	for _, mount := range mounts {
		if !path.IsAbs(mount.Destination) {
			return fmt.Errorf("mounts: the destination %q is not an absolute path", mount.Destination)
		}
	}
	if len(mounts) > 0 && !slices.ContainsFunc(mounts, func(mount specs.Mount) bool { return path.Clean(mount.Destination) == "/proc" }) {
		return errors.New("mounts: this list replaces the default one, so it needs /proc and the others that `ctr oci spec` prints")
	}
	return nil
}

func checkHooks(hooks *specs.Hooks) error {
	if hooks == nil {
		return nil
	}
	//nolint:staticcheck // Prestart is deprecated, but NVIDIA's hook is still one.
	for _, hook := range slices.Concat(hooks.Prestart, hooks.CreateRuntime, hooks.CreateContainer, hooks.StartContainer, hooks.Poststart, hooks.Poststop) {
		if !path.IsAbs(hook.Path) {
			return fmt.Errorf("hooks: %q is not an absolute path", hook.Path)
		}
	}
	return nil
}

func checkSeccomp(linux *specs.Linux) error {
	if linux != nil && linux.Seccomp != nil && linux.Seccomp.DefaultAction == "" {
		return errors.New("linux.seccomp: the profile has no defaultAction")
	}
	return nil
}
