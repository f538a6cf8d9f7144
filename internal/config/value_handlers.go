package config

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
)

// Handler is a runtime handler on containerd. An empty field takes the default.
type Handler struct {
	Type        string `json:"type,omitempty"        yaml:"type,omitempty"`
	Binary      string `json:"binary,omitempty"      yaml:"binary,omitempty"`
	Snapshotter string `json:"snapshotter,omitempty" yaml:"snapshotter,omitempty"`
}

// handlerName is what a RuntimeClass may name, or nothing for the default handler.
var handlerName = regexp.MustCompile(`^([a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?)?$`)

// handlers is the pflag.Value of runtime-handlers.
type handlers map[string]Handler

func (h *handlers) Type() string { return "handlers" }

func (h *handlers) String() string {
	var pairs []string
	for _, name := range slices.Sorted(maps.Keys(*h)) {
		pairs = append(pairs, name+"="+(*h)[name].Type+(*h)[name].Binary)
	}
	return strings.Join(pairs, ",")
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
	if _, taken := (*h)[name]; taken {
		return fmt.Errorf("handler %q is given twice", name)
	}
	if *h == nil {
		*h = handlers{}
	}
	(*h)[name] = handler
	return nil
}
