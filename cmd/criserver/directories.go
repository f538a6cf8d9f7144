package main

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"

	"github.com/criserver/criserver/internal/config"
	"github.com/criserver/criserver/internal/state"
)

// directories are the server's own, with symbolic links resolved. root is the owner label on our containers and
// network attachments, so two paths to the same directory must give the same text.
type directories struct{ root, run string }

func resolveDirectories(settings *config.Config) (dirs directories, err error) {
	if dirs.root, err = resolveLinks(settings.RootDirectory); err != nil {
		return dirs, fmt.Errorf("root-directory: %w", err)
	}
	if dirs.run, err = resolveLinks(settings.RunDirectory); err != nil {
		return dirs, fmt.Errorf("run-directory: %w", err)
	}
	return dirs, nil
}

// ownRun returns a subdirectory of the run directory. Its name holds a hash of root,
// because several servers may share the run directory.
func (d directories) ownRun(part string) string {
	owner := sha256.Sum256([]byte(d.root))
	return filepath.Join(d.run, fmt.Sprintf("%s-%x", part, owner[:4]))
}

// holds reports whether a pod or a container has a record under this key, as an adopted one has under its ID.
func (d directories) holds(key string) bool { return state.Holds(d.root, key) }

// resolveLinks resolves the links in an absolute path whose last parts may not exist yet.
func resolveLinks(path string) (string, error) {
	resolved, err := filepath.EvalSymlinks(path)
	if !errors.Is(err, fs.ErrNotExist) {
		return resolved, err
	}
	parent, err := resolveLinks(filepath.Dir(path))
	return filepath.Join(parent, filepath.Base(path)), err
}
