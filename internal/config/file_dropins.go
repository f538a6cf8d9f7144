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
	info, err := os.Stat(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return fmt.Errorf("read the configuration: %w", err)
	}
	// A handler names a program that runs as root, and anyone can make a directory beside a file in /tmp.
	if stat, ok := info.Sys().(*syscall.Stat_t); ok && stat.Uid != 0 && int(stat.Uid) != os.Geteuid() {
		return fmt.Errorf("%s belongs to user %d, who could run programs as root through it: give it to root, or set --config-dir", dir, stat.Uid)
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
			if err := l.applyFile(name, true); err != nil {
				return err
			}
		}
	}
	return nil
}
