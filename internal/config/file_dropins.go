package config

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
)

// dropInDir lies beside the configuration file.
const dropInDir = "config.d"

// applyDropIns reads a directory's YAML files in the order of their names. The directory may be absent.
func (l *loading) applyDropIns(dir string) error {
	if dir == "" {
		return nil
	}
	if err := requireTrusted(dir); errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	entries, err := os.ReadDir(dir)
	if err != nil {
		return fmt.Errorf("read the configuration: %w", err)
	}
	for _, entry := range entries {
		name := filepath.Join(dir, entry.Name())
		switch extension := strings.ToLower(filepath.Ext(name)); {
		case strings.HasPrefix(entry.Name(), "."): // An editor's lock, or the inside of a ConfigMap volume.
		case extension != ".yaml" && extension != ".yml":
			l.config.Warnings = append(l.config.Warnings, name+" is not read, because its name does not end in .yaml")
		default:
			if err := requireTrusted(name); err != nil {
				return err
			}
			if err := l.applyFile(name, true); err != nil {
				return err
			}
		}
	}
	return nil
}

// requireTrusted refuses what another user can write. A handler names a program that runs as root, and no one
// has named these files: anyone can make a config.d beside a file in /tmp.
func requireTrusted(path string) error {
	info, err := os.Stat(path)
	if err != nil {
		return fmt.Errorf("read the configuration: %w", err)
	}
	if stat, ok := info.Sys().(*syscall.Stat_t); ok && stat.Uid != 0 && int(stat.Uid) != os.Geteuid() {
		return fmt.Errorf("%s belongs to user %d, who could run programs as root through it (give it to root)", path, stat.Uid)
	}
	if info.Mode().Perm()&0o002 != 0 {
		return fmt.Errorf("%s is writable by everyone, who could run programs as root through it (chmod o-w)", path)
	}
	return nil
}
