// Package cniconf reads the node's CNI configuration, and writes one from a template.
package cniconf

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/utils"
	"github.com/containernetworking/cni/pkg/version"

	"github.com/criserver/criserver/internal/jsonline"
)

// MaxBytes bounds a configuration file.
const MaxBytes = 1 << 20

// ErrNone means that a directory holds no configuration.
var ErrNone = errors.New("no CNI configuration (.conflist, .conf or .json)")

// Read reads the first file by name. A broken one is an error: to pass over it would put
// pods on another network. The list's Bytes hold the whole chain, so they alone can undo an ADD.
func Read(dir string) (file string, list *libcni.NetworkConfigList, err error) {
	files, err := configFiles(dir)
	if err != nil {
		return "", nil, err
	}
	if len(files) == 0 {
		return "", nil, fmt.Errorf("%w in %s: install a pod network, or set --cni-conf-dir", ErrNone, dir)
	}
	file = slices.Min(files)
	text, err := readText(file)
	if err == nil {
		list, err = parseList(text, dir)
	}
	if err != nil {
		return file, nil, fmt.Errorf("CNI configuration %s is broken: %w", file, err)
	}
	return file, list, nil
}

func configFiles(dir string) ([]string, error) {
	files, err := libcni.ConfFiles(dir, []string{".conf", ".conflist", ".json"})
	if err != nil {
		return nil, fmt.Errorf("read the CNI configuration directory: %w", err)
	}
	// Installers and editors keep their unfinished files under hidden names.
	return slices.DeleteFunc(files, func(file string) bool { return strings.HasPrefix(filepath.Base(file), ".") }), nil
}

// parseList takes the text of a file in dir. With no dir, it looks for no further plugins.
func parseList(text []byte, dir string) (*libcni.NetworkConfigList, error) {
	fields, err := parseObject(text)
	if err != nil {
		return nil, err
	}
	// The content tells a single plugin from a list, because installers mix up the extensions.
	if fields["plugins"] == nil && fields["type"] != nil {
		fields["plugins"] = slices.Concat([]byte("["), text, []byte("]"))
	}
	list, err := parseFields(fields)
	if err != nil {
		return nil, err
	}
	if err := utils.ValidateNetworkName(list.Name); err != nil {
		return nil, err
	}
	if supported := version.All.SupportedVersions(); list.CNIVersion != "" && !slices.Contains(supported, list.CNIVersion) {
		return nil, fmt.Errorf("cniVersion %q is not one of %s", list.CNIVersion, strings.Join(supported, ", "))
	}
	if dir != "" && !list.LoadOnlyInlinedPlugins {
		if list, err = inlinePlugins(list, fields, filepath.Join(dir, list.Name)); err != nil {
			return nil, err
		}
	}
	if len(list.Plugins) == 0 {
		return nil, errors.New(`it has neither "plugins" nor "type"`)
	}
	return list, nil
}

// inlinePlugins appends the plugins that CNI 1.1 lets a vendor drop into a directory named after the network.
func inlinePlugins(list *libcni.NetworkConfigList, fields map[string]json.RawMessage, dir string) (*libcni.NetworkConfigList, error) {
	files, err := libcni.ConfFiles(dir, []string{".conf"})
	if len(files) == 0 && (err == nil || errors.Is(err, syscall.ENOTDIR)) {
		return list, nil
	}
	if err != nil {
		return nil, err
	}
	var plugins []json.RawMessage
	for _, plugin := range list.Plugins {
		plugins = append(plugins, plugin.Bytes)
	}
	for _, file := range files {
		text, err := readText(file)
		if err == nil {
			_, err = parseObject(text)
		}
		if err == nil {
			_, err = libcni.NetworkPluginConfFromBytes(text)
		}
		if err != nil {
			return nil, fmt.Errorf("%s: %w", file, err)
		}
		plugins = append(plugins, text)
	}
	if fields["plugins"], err = json.Marshal(plugins); err != nil {
		return nil, err
	}
	return parseFields(fields)
}

func parseFields(fields map[string]json.RawMessage) (*libcni.NetworkConfigList, error) {
	text, err := json.Marshal(fields)
	if err != nil {
		return nil, err
	}
	return libcni.NetworkConfFromBytes(text)
}

func readText(file string) ([]byte, error) {
	// A FIFO must not block the open.
	handle, err := os.OpenFile(file, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	defer func() { _ = handle.Close() }()
	if info, err := handle.Stat(); err != nil || !info.Mode().IsRegular() || info.Size() > MaxBytes {
		return nil, errors.Join(err, errors.New("it is not a regular file of at most 1 MiB"))
	}
	text, err := io.ReadAll(handle)
	return bytes.TrimPrefix(text, []byte("\uFEFF")), err
}

func parseObject(text []byte) (fields map[string]json.RawMessage, err error) {
	err = json.Unmarshal(text, &fields)
	if line, found := jsonline.Of(text, err); found && !json.Valid(text) {
		return nil, fmt.Errorf("line %d: %w", line, err)
	}
	if err != nil || fields == nil {
		return nil, errors.New("it is not a JSON object")
	}
	return fields, nil
}
