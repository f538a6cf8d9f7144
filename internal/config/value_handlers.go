package config

import (
	"encoding/json"
	"fmt"
	"regexp"
	"strings"

	"github.com/containerd/containerd/v2/plugins"
	specs "github.com/opencontainers/runtime-spec/specs-go"
)

const (
	runcHandler = "runc"
	runcShim    = plugins.RuntimeRuncV2
)

// Handler is an entry of runtime-handlers. An empty field takes the default. docs/handlers.md says what each means.
type Handler struct {
	Type        string `json:"type,omitempty"         yaml:"type,omitempty"`
	RuntimePath string `json:"runtime-path,omitempty" yaml:"runtime-path,omitempty"`
	Binary      string `json:"binary,omitempty"       yaml:"binary,omitempty"`
	Snapshotter string `json:"snapshotter,omitempty"  yaml:"snapshotter,omitempty"`
	// Options hold TOML's types, which only the shim can narrow.
	Options map[string]any `json:"options,omitempty" yaml:"options,omitempty"`

	PodAnnotations       []string `json:"pod-annotations,omitempty"       yaml:"pod-annotations,omitempty"`
	ContainerAnnotations []string `json:"container-annotations,omitempty" yaml:"container-annotations,omitempty"`

	NoHostDevices     bool `json:"privileged-without-host-devices,omitempty"                     yaml:"privileged-without-host-devices,omitempty"`
	AllDevicesAllowed bool `json:"privileged-without-host-devices-all-devices-allowed,omitempty" yaml:"privileged-without-host-devices-all-devices-allowed,omitempty"`
	CgroupWritable    bool `json:"cgroup-writable,omitempty"                                     yaml:"cgroup-writable,omitempty"`

	BaseRuntimeSpec string `json:"base-runtime-spec,omitempty" yaml:"base-runtime-spec,omitempty"`
	baseSpec        *specs.Spec
}

func (h Handler) usesRuncShim() bool { return h.Type == "" || h.Type == runcShim }

// handlerName is what a RuntimeClass may name, or nothing for the default handler.
var handlerName = regexp.MustCompile(`^([a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?)?$`)

// handlers is the pflag.Value of runtime-handlers.
type handlers map[string]Handler

func (h *handlers) Type() string { return "handlers" }

func (h *handlers) String() string {
	if len(*h) == 0 {
		return ""
	}
	text, _ := json.Marshal(*h) // decodeOptions has checked the only values that might not encode.
	return string(text)
}

// Set takes NAME=RUNTIME pairs, or the file's map on one line.
func (h *handlers) Set(text string) error {
	if strings.HasPrefix(strings.TrimSpace(text), "{") {
		root, err := parseYAML("the map", []byte(text))
		if err != nil {
			return err
		}
		return setHandlers(h, root)
	}
	for _, pair := range splitList(text) {
		name, runtime, _ := strings.Cut(pair, "=")
		if runtime = strings.TrimSpace(runtime); runtime == "" {
			return fmt.Errorf("%q is not NAME=BINARY or NAME=TYPE, such as crun=/usr/bin/crun, nor a map in braces", pair)
		}
		if err := h.add(strings.TrimSpace(name), shortHandler(runtime)); err != nil {
			return err
		}
	}
	return nil
}

// shortHandler tells a type, which is a dotted name such as io.containerd.kata.v2, from a binary.
func shortHandler(runtime string) Handler {
	if strings.Contains(runtime, ".") && !strings.Contains(runtime, "/") {
		return Handler{Type: runtime}
	}
	return Handler{Binary: runtime}
}

func (h *handlers) add(name string, handler Handler) error {
	if !handlerName.MatchString(name) {
		return fmt.Errorf("%q cannot be a RuntimeClass's handler: use lower-case letters, digits and dashes", name)
	}
	if _, taken := (*h)[name]; taken {
		return fmt.Errorf("handler %q is given twice", name)
	}
	if *h == nil {
		*h = handlers{}
	}
	(*h)[name] = handler
	return nil
}
