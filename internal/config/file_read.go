package config

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// readFile passes each top-level key of a YAML file to apply. Its errors name the file and the line.
func readFile(name string, content []byte, apply func(key string, node *yaml.Node) error) error {
	decoder := yaml.NewDecoder(bytes.NewReader(content))
	for seen := false; ; {
		var document yaml.Node
		if err := decoder.Decode(&document); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return fmt.Errorf("%s: not valid YAML: %s", name, locateSyntaxError(content, err))
		}
		root := document.Content[0]
		if isNull(root) {
			continue
		}
		if seen {
			return fmt.Errorf("%s:%d: a second YAML document starts here (remove the --- above it)", name, root.Line)
		}
		seen = true
		if located, ok := errors.AsType[lineError](eachEntry(root, apply)); ok {
			return fmt.Errorf("%s:%d: %w", name, located.line, located)
		}
	}
}

// locateSyntaxError gives the line that the parser leaves out of an error on the first line, a bad
// character or an unknown alias. It is the last line without which the error is gone.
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

// syntaxError returns io.EOF for valid YAML.
func syntaxError(content []byte) error {
	for decoder := yaml.NewDecoder(bytes.NewReader(content)); ; {
		if err := decoder.Decode(new(yaml.Node)); err != nil {
			return err
		}
	}
}

// eachEntry visits a map. Every error that it returns has a line.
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

type lineError struct {
	error
	line int
}

// at places err at node's line, unless it has a more exact one.
func at(node *yaml.Node, err error) error {
	if inner, ok := errors.AsType[lineError](err); ok {
		return lineError{err, inner.line}
	}
	return lineError{err, node.Line}
}

func unknownKey(key string, valid []string) error {
	return fmt.Errorf("unknown key %q (nearest: %s)", key, nearest(key, valid))
}
