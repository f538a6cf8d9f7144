package config

import (
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/pflag"
	"go.yaml.in/yaml/v3"
)

// A value is one setting's type: how a flag spells it, how the file does, and how it is printed.
type value interface {
	pflag.Value
	decode(node *yaml.Node) error
	// printable returns what the YAML and JSON encoders are given.
	printable() any
}

// scalar is a value that is spelled the same in a flag and in the file.
type scalar[T any] struct {
	target *T
	kind   string
	parse  func(string) (T, error)
	// parseInFile, if set, is stricter than parse.
	parseInFile func(string) (T, error)
	format      func(T) string
}

func (s *scalar[T]) Type() string          { return s.kind }
func (s *scalar[T]) String() string        { return s.format(*s.target) }
func (s *scalar[T]) Set(text string) error { return s.set(s.parse, text) }

func (s *scalar[T]) set(parse func(string) (T, error), text string) error {
	parsed, err := parse(strings.TrimSpace(text))
	if err == nil {
		*s.target = parsed
	}
	return err
}

func (s *scalar[T]) decode(node *yaml.Node) error {
	text, err := scalarText(node)
	if err != nil {
		return err
	}
	if s.parseInFile != nil {
		return s.set(s.parseInFile, text)
	}
	return s.set(s.parse, text)
}

func (s *scalar[T]) printable() any {
	if on, ok := any(*s.target).(bool); ok {
		return on
	}
	return s.String()
}

// list is a sequence in the file, and comma-separated in a flag, which may be repeated.
type list struct {
	target      *[]string
	kind        string
	parse       func(string) (string, error)
	parseInFile func(string) (string, error)
	replaced    bool
}

func (l *list) Type() string   { return l.kind }
func (l *list) String() string { return strings.Join(*l.target, ",") }
func (l *list) printable() any { return append([]string{}, *l.target...) }

func (l *list) Set(text string) error {
	if !l.replaced {
		*l.target, l.replaced = nil, true
	}
	return l.add(l.parse, splitList(text))
}

func (l *list) add(parse func(string) (string, error), items []string) error {
	for _, item := range items {
		parsed, err := parse(item)
		if err != nil {
			return err
		}
		*l.target = append(*l.target, parsed)
	}
	return nil
}

func (l *list) decode(node *yaml.Node) error {
	parse := l.parse
	if l.parseInFile != nil {
		parse = l.parseInFile
	}
	*l.target = nil
	if node.Kind != yaml.SequenceNode {
		text, err := scalarText(node)
		if err != nil {
			return errors.New("expected a list, such as [a, b]")
		}
		return l.add(parse, splitList(text))
	}
	for _, item := range node.Content {
		text, err := scalarText(followAlias(item))
		if err == nil {
			err = l.add(parse, []string{text})
		}
		if err != nil {
			return at(item, err)
		}
	}
	return nil
}

func splitList(text string) []string {
	var items []string
	for item := range strings.SplitSeq(text, ",") {
		if item = strings.TrimSpace(item); item != "" {
			items = append(items, item)
		}
	}
	return items
}

// scalarText ignores YAML's own typing, so that a quoted value reads as a bare one does.
func scalarText(node *yaml.Node) (string, error) {
	switch {
	case node.Kind != yaml.ScalarNode:
		return "", errors.New("expected a single value, not a list or a map")
	case isNull(node):
		return "", nil
	case strings.ContainsAny(strings.TrimSpace(node.Value), "\r\n"):
		return "", fmt.Errorf("%q spans several lines", node.Value)
	}
	return strings.TrimSpace(node.Value), nil
}

func isNull(node *yaml.Node) bool { return node.Kind == yaml.ScalarNode && node.ShortTag() == "!!null" }

func followAlias(node *yaml.Node) *yaml.Node {
	if node.Kind == yaml.AliasNode {
		return node.Alias
	}
	return node
}
