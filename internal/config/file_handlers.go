package config

import (
	"fmt"
	"maps"
	"slices"

	"go.yaml.in/yaml/v3"
)

func setHandlers(h *handlers, node *yaml.Node) error {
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
	err := eachEntry(node, func(key string, entry *yaml.Node) (err error) {
		if fields[key] == nil {
			return unknownKey(key, slices.Sorted(maps.Keys(fields)))
		}
		*fields[key], err = scalarText(entry)
		return err
	})
	return handler, err
}
