package state

import (
	"encoding/json"
	"os"
	"path/filepath"
)

// JSONFile is the name of a backend's small file that holds a T. It is not synced, because a power
// cut ends the container that it describes.
type JSONFile[T any] string

// Save replaces the file in dir.
func (f JSONFile[T]) Save(dir string, value T) error {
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

// Load returns nil for a file that is missing or damaged, and for an empty dir.
func (f JSONFile[T]) Load(dir string) *T {
	if dir == "" {
		return nil
	}
	var value T
	if encoded, err := os.ReadFile(filepath.Join(dir, string(f))); err != nil || json.Unmarshal(encoded, &value) != nil {
		return nil
	}
	return &value
}
