package config

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// parseYAML returns the file's one document, or nil if it has none. The parser deals with byte-order marks, UTF-16 and CRLF.
func parseYAML(name string, content []byte) (root *yaml.Node, err error) {
	decoder := yaml.NewDecoder(bytes.NewReader(content))
	for {
		var document yaml.Node
		switch err := decoder.Decode(&document); {
		case errors.Is(err, io.EOF):
			return root, nil
		case err != nil:
			return nil, fmt.Errorf("%s: not valid YAML: %s%s", name, locateSyntaxError(content, err), syntaxHint(err))
		case isNull(document.Content[0]):
		case root != nil:
			return nil, fmt.Errorf("%s:%d: a second YAML document starts here (remove the --- above it)", name, document.Content[0].Line)
		default:
			root = document.Content[0]
		}
	}
}

// locateSyntaxError adds the line number where the parser gives none: for a fault on the first line, a bad character
// or an unknown alias. It drops lines from the end until the error goes away, and the last one dropped is at fault.
func locateSyntaxError(content []byte, err error) string {
	message := strings.TrimPrefix(err.Error(), "yaml: ")
	if strings.HasPrefix(message, "line ") {
		return message
	}
	lines := slices.Collect(bytes.Lines(content))
	line := len(lines)
	for line > 1 && syntaxError(bytes.Join(lines[:line-1], nil)).Error() == err.Error() {
		line--
	}
	return fmt.Sprintf("line %d: %s", line, message)
}

// syntaxHint names the usual cause of the two errors that come from characters which an editor does not show.
func syntaxHint(err error) string {
	switch {
	case strings.Contains(err.Error(), "cannot start any token"):
		return " (indent with spaces, not tabs, and quote a value that begins with a symbol)"
	case strings.Contains(err.Error(), "mapping values are not allowed"):
		return " (on this line and the one above, check the indentation and that a plain space follows the colon)"
	}
	return ""
}

// syntaxError returns io.EOF for valid YAML.
func syntaxError(content []byte) error {
	for decoder := yaml.NewDecoder(bytes.NewReader(content)); ; {
		if err := decoder.Decode(new(yaml.Node)); err != nil {
			return err
		}
	}
}

// eachEntry visits a map in order, and refuses a repeated key. Every error that it returns is a lineError.
// Decoding into a struct with KnownFields would not do: it ignores a key with no value, and its errors name Go types.
func eachEntry(node *yaml.Node, visit func(key string, value *yaml.Node) error) error {
	if isNull(node) {
		return nil
	}
	if node.Kind != yaml.MappingNode {
		return at(node, errors.New(`expected "name: value" lines`))
	}
	firstLine := map[string]int{}
	for i := 0; i < len(node.Content); i += 2 {
		keyNode := node.Content[i]
		key, err := scalarText(keyNode)
		if err != nil {
			return at(keyNode, err)
		}
		if line, repeated := firstLine[key]; repeated {
			return at(keyNode, fmt.Errorf("%q is already set on line %d", key, line))
		}
		firstLine[key] = keyNode.Line
		if err := visit(key, followAlias(node.Content[i+1])); err != nil {
			return at(keyNode, err)
		}
	}
	return nil
}

// scalarText ignores YAML's own typing, so that a quoted value reads as a bare one does.
func scalarText(node *yaml.Node) (string, error) {
	text := strings.TrimSpace(node.Value)
	switch {
	case node.Kind != yaml.ScalarNode:
		return "", errors.New("expected a single value, not a list or a map")
	case isNull(node):
		return "", nil
	case strings.ContainsAny(text, "\r\n"):
		return "", fmt.Errorf("%q spans several lines", node.Value)
	}
	return text, nil
}

func isNull(node *yaml.Node) bool { return node.Kind == yaml.ScalarNode && node.ShortTag() == "!!null" }

func followAlias(node *yaml.Node) *yaml.Node { return cmp.Or(node.Alias, node) }

// lineError is an error at a line of the file.
type lineError struct {
	error
	line int
}

// at places err at node's line, unless err already has the line of a node further in.
func at(node *yaml.Node, err error) error {
	if inner, ok := errors.AsType[lineError](err); ok {
		return lineError{err, inner.line}
	}
	return lineError{err, node.Line}
}
