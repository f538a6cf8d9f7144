// Package nodetest has a node's files in memory, for tests.
package nodetest

import (
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"github.com/criserver/criserver/cmd/criserver/internal/migrate/node"
)

// Files is a [node.Files]. A directory exists if it holds a file.
type Files map[string]node.Content

// Set writes a file of text.
func (f Files) Set(path, text string) { f[path] = node.Content{Data: []byte(text), Mode: 0o644} }

// Text is "" for a file that does not exist.
func (f Files) Text(path string) string { return string(f[path].Data) }

// Read implements [node.Files].
func (f Files) Read(path string) (*node.Content, error) {
	content, exists := f[path]
	if !exists {
		return nil, nil
	}
	return &node.Content{Data: slices.Clone(content.Data), Mode: content.Mode}, nil
}

// Write implements [node.Files].
func (f Files) Write(path string, content *node.Content) error {
	if content == nil {
		delete(f, path)
	} else {
		f[path] = *content
	}
	return nil
}

// RemoveDrafts implements [node.Files]. A write in memory leaves none.
func (Files) RemoveDrafts(string) error { return nil }

// Glob implements [node.Files].
func (f Files) Glob(pattern string) ([]string, error) {
	found := map[string]bool{}
	depth := strings.Count(pattern, "/") + 1
	for file := range f {
		names := strings.Split(file, "/")
		path := strings.Join(names[:min(depth, len(names))], "/")
		if matches, err := filepath.Match(pattern, path); err != nil {
			return nil, err
		} else if matches {
			found[path] = true
		}
	}
	return slices.Sorted(maps.Keys(found)), nil
}
