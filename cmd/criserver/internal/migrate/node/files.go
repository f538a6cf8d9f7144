// Package node is what a move reads and changes on a machine: files, systemd's units and processes.
// Each is a small interface, so that the steps can be tested without root.
package node

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"syscall"

	"github.com/moby/sys/atomicwriter"
)

// Content is a file's data and permissions. A nil *Content is a file that does not exist.
type Content struct {
	Data []byte      `json:"data"`
	Mode fs.FileMode `json:"mode"`
}

// Files are the node's files.
type Files interface {
	// Read returns nil for a file that does not exist.
	Read(path string) (*Content, error)
	// Write replaces a file, or removes it if content is nil. A power cut leaves the old content or the new.
	Write(path string, content *Content) error
	// RemoveDrafts removes what killed writes of a file have left beside it, which may hold secrets. Write does so too.
	RemoveDrafts(path string) error
	// Glob is [filepath.Glob].
	Glob(pattern string) ([]string, error)
}

// Disk is this machine's [Files].
type Disk struct{}

// Read implements [Files].
func (Disk) Read(path string) (*Content, error) {
	info, err := os.Stat(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	data, err := os.ReadFile(path)
	return &Content{Data: data, Mode: info.Mode().Perm()}, err
}

// Write implements [Files]. It writes through a symbolic link, and keeps the file's owner.
func (d Disk) Write(path string, content *Content) error {
	if err := d.RemoveDrafts(path); err != nil {
		return err
	}
	if content == nil {
		if err := os.Remove(path); errors.Is(err, fs.ErrNotExist) {
			return nil
		} else if err != nil {
			return err
		}
		return syncDirectory(filepath.Dir(path))
	}
	path = followLinks(path)
	if err := makeDirectory(filepath.Dir(path)); err != nil {
		return err
	}
	former, statErr := os.Stat(path)
	if err := atomicwriter.WriteFile(path, content.Data, content.Mode); err != nil {
		return err
	}
	if statErr == nil {
		owner := former.Sys().(*syscall.Stat_t)
		if err := os.Chown(path, int(owner.Uid), int(owner.Gid)); err != nil {
			return err
		}
	}
	return syncDirectory(filepath.Dir(path))
}

// RemoveDrafts implements [Files]. The lock on the move shows that no write is under way.
func (Disk) RemoveDrafts(path string) error {
	dir, name := filepath.Split(followLinks(path))
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	// The name is that of New in atomicwriter.go.
	draft := regexp.MustCompile(`^\.tmp-` + regexp.QuoteMeta(name) + `\d+$`)
	for _, entry := range entries {
		if draft.MatchString(entry.Name()) {
			err = errors.Join(err, os.Remove(filepath.Join(dir, entry.Name())))
		}
	}
	return err
}

// followLinks leaves the path of a missing file as it is.
func followLinks(path string) string {
	if target, err := filepath.EvalSymlinks(path); err == nil {
		return target
	}
	return path
}

// Glob implements [Files].
func (Disk) Glob(pattern string) ([]string, error) { return filepath.Glob(pattern) }

// makeDirectory is [os.MkdirAll], with each new entry synced.
func makeDirectory(path string) error {
	if _, err := os.Stat(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := makeDirectory(filepath.Dir(path)); err != nil {
		return err
	}
	if err := os.Mkdir(path, 0o755); err != nil {
		return err
	}
	return syncDirectory(filepath.Dir(path))
}

func syncDirectory(path string) error {
	dir, err := os.Open(path)
	if err != nil {
		return err
	}
	defer dir.Close()
	return dir.Sync()
}
