package config

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"

	"github.com/spf13/pflag"
	"go.yaml.in/yaml/v3"
)

// applyFile gives each key's value to the flag of that name, unless the command line has set it.
func (l *loading) applyFile(name string, isDropIn bool) error {
	content, err := os.ReadFile(name)
	if err != nil {
		return fmt.Errorf("read the configuration: %w", err)
	}
	root, err := parseYAML(name, content)
	if root == nil {
		return err
	}
	err = eachEntry(root, func(key string, node *yaml.Node) error {
		if l.settings.Lookup(key) == nil {
			return unknownKey(key, visibleNames(l.settings))
		}
		if err := l.applyKey(key, node, isDropIn); err != nil {
			return fmt.Errorf("%s: %w", key, err)
		}
		if !l.settings.Changed(key) {
			l.origins[key] = fmt.Sprintf("%s:%d", name, node.Line)
		}
		if key == handlersKey && node.Kind == yaml.MappingNode {
			return l.placeHandlers(name, node)
		}
		return nil
	})
	if located, failed := errors.AsType[lineError](err); failed {
		return fmt.Errorf("%s:%d: %w", name, located.line, located)
	}
	return nil
}

func (l *loading) applyKey(key string, node *yaml.Node, isDropIn bool) error {
	switch {
	case key == handlersKey && isDropIn:
		return l.mergeHandlers(node)
	case l.settings.Changed(key):
		// Check the value on a throwaway copy. A bad one would otherwise stop the server on the day the flag is removed.
		return setValue(Default().flags().Lookup(key).Value, node)
	}
	return setValue(l.settings.Lookup(key).Value, node)
}

// mergeHandlers adds a drop-in's handlers to the others, so that two installers do not undo each other.
// Each replaces an earlier file's handler of its name, but not the command line's.
func (l *loading) mergeHandlers(node *yaml.Node) error {
	var added handlers
	if err := setValue(&added, node); err != nil {
		return err
	}
	merged := map[string]Handler{}
	for _, layer := range []map[string]Handler{l.config.RuntimeHandlers, added, l.flagHandlers} {
		maps.Copy(merged, layer)
	}
	if len(merged) > 0 {
		l.config.RuntimeHandlers = merged
	}
	return nil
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
	if value.Type() != pathType && value.Type() != pathsType {
		return nil
	}
	_, err := optional(parseAbsolute)(text)
	return err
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

func unknownKey(key string, valid []string) error {
	return fmt.Errorf("unknown key %q (nearest: %s)", key, nearest(key, valid))
}
