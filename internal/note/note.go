// Package note keeps a backend's small JSON files. They are not synced, because a power cut ends the
// container that they describe.
package note

import (
	"encoding/json"
	"os"
	"path/filepath"
)

// File is the name of a note that holds a T.
type File[T any] string

// Save replaces the note in dir.
func (f File[T]) Save(dir string, value T) error {
	encoded, err := json.Marshal(value)
	if err != nil {
		return err
	}
	path := filepath.Join(dir, string(f))
	if err := os.WriteFile(path+".new", encoded, 0o600); err != nil {
		return err
	}
	return os.Rename(path+".new", path)
}

// Load returns nil for a note that is missing or damaged, and for an empty dir.
func (f File[T]) Load(dir string) *T {
	if dir == "" {
		return nil
	}
	var value T
	if encoded, err := os.ReadFile(filepath.Join(dir, string(f))); err != nil || json.Unmarshal(encoded, &value) != nil {
		return nil
	}
	return &value
}
