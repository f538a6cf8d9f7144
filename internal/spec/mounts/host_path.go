package mounts

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	securejoin "github.com/cyphar/filepath-securejoin"

	"github.com/criserver/criserver/internal/errclass"
)

const hostDirMode = 0o755

// follow returns where a host path leads, after making it if it is missing and may be made.
func (r *Resolver) follow(path string) (string, error) {
	destination, err := filepath.EvalSymlinks(path)
	if err == nil {
		return destination, nil
	}
	if !errors.Is(err, fs.ErrNotExist) {
		return "", errclass.Invalid.Errorf("host path %s cannot be followed: %w", path, err)
	}
	if link := danglingLink(path); link != "" {
		return "", errclass.Invalid.Errorf("host path %s does not exist: %s is a symbolic link that leads nowhere (create its target; no setting does)", path, link)
	}
	// SecureJoin follows the links in the part that exists, so a path counts by where it leads and not by its spelling.
	if destination, err = securejoin.SecureJoin("/", path); err != nil {
		return "", errclass.Invalid.Errorf("host path %s cannot be followed: %w", path, err)
	}
	switch tree := r.treeOf(destination); {
	case r.CreateMissing:
		err = os.MkdirAll(destination, hostDirMode)
	case tree != "":
		err = makeWithin(tree, destination)
	default:
		return "", errclass.Invalid.Errorf("host path %s does not exist (create it, add %s to --create-host-paths-under, or start with --create-missing-host-paths)", path, destination)
	}
	if err != nil {
		return "", fmt.Errorf("create the missing host path: %w", err)
	}
	return filepath.EvalSymlinks(destination)
}

// treeOf returns the real path of a listed tree that holds destination, or "". A tree may itself be
// missing, or be reached through a link, as /var/run and /lib/modules are.
func (r *Resolver) treeOf(destination string) string {
	for _, listed := range r.CreateUnder {
		if tree, err := securejoin.SecureJoin("/", listed); err == nil && within(destination, tree) {
			return tree
		}
	}
	return ""
}

// makeWithin stays inside tree, even if a pod that has it mounted plants a link on the way meanwhile.
func makeWithin(tree, dir string) error {
	below, err := filepath.Rel(tree, dir)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(tree, hostDirMode); err != nil {
		return err
	}
	root, err := os.OpenRoot(tree)
	if err != nil {
		return err
	}
	defer root.Close()
	return root.MkdirAll(below, hostDirMode)
}

// danglingLink returns the link that makes path missing, if it is one.
func danglingLink(path string) string {
	for path = filepath.Clean(path); path != "/"; path = filepath.Dir(path) {
		if _, err := os.Lstat(path); err == nil {
			if _, err := os.Stat(path); err != nil {
				return path
			}
			break
		}
	}
	return ""
}
