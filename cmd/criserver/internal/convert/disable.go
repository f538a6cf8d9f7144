package convert

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
)

const (
	disabledKey = "disabled_plugins"
	requiredKey = "required_plugins"
)

// DisablePlugin returns the files to write so that containerd's CRI plugin is off, and none if it is off already.
// All else in them stays as it is. An existing file is marked Secret, since it may hold a registry's login.
func DisablePlugin(_ context.Context, from Containerd) ([]File, error) {
	files, err := readFiles(from.configFile())
	if err != nil {
		return nil, err
	}
	if len(files) == 0 {
		content := fmt.Appendf(nil, "version = 2\n%s = [%q]\n", disabledKey, criSection)
		return []File{{Path: from.configFile(), Content: content, Mode: 0o644}}, nil
	}
	// containerd 1.x knows the plugin only by its short name in version 1, and refuses that name in version 2.
	// An import's version replaces the main file's.
	name := shortName
	if slices.ContainsFunc(files, func(file configFile) bool { return file.Version > 1 }) {
		name = criSection
	}
	var changed []File
	for i, file := range files {
		// containerd joins the lists of all files. So no import can turn the plugin on again, but one that requires it
		// would keep containerd from starting.
		content := removeItems(file.content, requiredKey, isPluginName)
		if i == 0 && !slices.Contains(file.Disabled, name) {
			content = addItem(content, disabledKey, name)
		}
		if bytes.Equal(content, file.content) {
			continue
		}
		if _, err := parseDocument(file.path, content); err != nil {
			return nil, fmt.Errorf("cannot edit %s: add %q to its %s yourself, and remove that from its %s", file.path, name, disabledKey, requiredKey)
		}
		replacement, err := replacing(file.path, content)
		if err != nil {
			return nil, err
		}
		changed = append(changed, replacement)
	}
	return changed, nil
}

// replacing keeps a file's mode, and names the target of a link so that the link stays.
func replacing(path string, content []byte) (File, error) {
	path, err := filepath.EvalSymlinks(path)
	if err != nil {
		return File{}, err
	}
	info, err := os.Stat(path)
	if err != nil {
		return File{}, err
	}
	return File{Path: path, Content: content, Mode: info.Mode().Perm(), Secret: true}, nil
}
