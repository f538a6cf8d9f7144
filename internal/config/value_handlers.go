package config

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// Handler is a runtime handler on containerd. An empty field takes the default.
type Handler struct {
	Type        string `json:"type,omitempty"        yaml:"type,omitempty"`
	Binary      string `json:"binary,omitempty"      yaml:"binary,omitempty"`
	Snapshotter string `json:"snapshotter,omitempty" yaml:"snapshotter,omitempty"`
}

// handlerName is what a RuntimeClass may name, or nothing for the default handler.
var handlerName = regexp.MustCompile(`^([a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?)?$`)

// handlers is the value of runtime-handlers.
type handlers struct{ target *map[string]Handler }

func (h *handlers) Type() string { return "handlers" }

func (h *handlers) String() string {
	var pairs []string
	for _, name := range slices.Sorted(maps.Keys(*h.target)) {
		pairs = append(pairs, name+"="+(*h.target)[name].Type+(*h.target)[name].Binary)
	}
	return strings.Join(pairs, ",")
}

func (h *handlers) printable() any {
	if *h.target == nil {
		return map[string]Handler{}
	}
	return *h.target
}

func (h *handlers) Set(text string) error {
	for _, pair := range splitList(text) {
		name, runtime, _ := strings.Cut(pair, "=")
		if runtime = strings.TrimSpace(runtime); runtime == "" {
			return fmt.Errorf("%q is not NAME=BINARY or NAME=TYPE, such as crun=/usr/bin/crun", pair)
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
	if _, taken := (*h.target)[name]; taken {
		return fmt.Errorf("handler %q is given twice", name)
	}
	if *h.target == nil {
		*h.target = map[string]Handler{}
	}
	(*h.target)[name] = handler
	return nil
}

func (h *handlers) decode(node *yaml.Node) error {
	return eachEntry(node, func(name string, entry *yaml.Node) error {
		handler, err := decodeHandler(entry)
		if err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
		return h.add(name, handler)
	})
}

func decodeHandler(node *yaml.Node) (Handler, error) {
	if runtime, err := scalarText(node); err == nil {
		return shortHandler(runtime), nil
	}
	var handler Handler
	fields := map[string]*string{"type": &handler.Type, "binary": &handler.Binary, "snapshotter": &handler.Snapshotter}
	err := eachEntry(node, func(key string, entry *yaml.Node) error {
		field, known := fields[key]
		if !known {
			return unknownKey(key, slices.Sorted(maps.Keys(fields)))
		}
		var err error
		*field, err = scalarText(entry)
		return err
	})
	return handler, err
}
