package config

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"

	"github.com/spf13/pflag"
	"go.yaml.in/yaml/v3"
)

// setFlags gives each key's value to the flag of that name, unless the command line has set it.
func setFlags(settings *pflag.FlagSet, root *yaml.Node) error {
	return eachEntry(root, func(key string, node *yaml.Node) error {
		flag := settings.Lookup(key)
		if flag == nil {
			return unknownKey(key, visibleNames(settings))
		}
		if flag.Changed {
			// Check the value on a throwaway copy. A bad one would otherwise stop the server on the day the flag is removed.
			flag = Default().flags().Lookup(key)
		}
		flag.Changed = true
		if err := setValue(flag.Value, node); err != nil {
			return fmt.Errorf("%s: %w", key, err)
		}
		return nil
	})
}

func setValue(value pflag.Value, node *yaml.Node) error {
	switch value := value.(type) {
	case *list:
		return setList(value, node)
	case *handlers:
		return setHandlers(value, node)
	}
	text, err := scalarText(node)
	if err != nil {
		return err
	}
	return cmp.Or(refuseRelativePath(value, text), value.Set(text))
}

// refuseRelativePath is for the file alone, where it is unclear which directory a relative path would start from.
func refuseRelativePath(value pflag.Value, text string) error {
	if (value.Type() == pathType || value.Type() == pathsType) && text != "" && !filepath.IsAbs(text) {
		return fmt.Errorf("%q is not an absolute path", text)
	}
	return nil
}

// setList takes a sequence, whose items may hold commas, or one comma-separated text as the flag does.
func setList(l *list, node *yaml.Node) error {
	items := node.Content
	if node.Kind != yaml.SequenceNode {
		text, err := scalarText(node)
		if err != nil {
			return errors.New("expected a list, such as [a, b]")
		}
		for _, item := range splitList(text) {
			items = append(items, &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!str", Value: item, Line: node.Line})
		}
	}
	*l.target = nil
	for _, item := range items {
		text, err := scalarText(followAlias(item))
		if err == nil {
			err = cmp.Or(refuseRelativePath(l, text), l.add(text))
		}
		if err != nil {
			return at(item, err)
		}
	}
	return nil
}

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

func unknownKey(key string, valid []string) error {
	return fmt.Errorf("unknown key %q (nearest: %s)", key, nearest(key, valid))
}
