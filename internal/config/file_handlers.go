package config

import (
	"fmt"
	"maps"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// The keys of a handler that the checks across keys name.
const (
	optionsKey           = "options"
	noHostDevicesKey     = "privileged-without-host-devices"
	allDevicesAllowedKey = noHostDevicesKey + "-all-devices-allowed"
)

func setHandlers(h *handlers, node *yaml.Node) error {
	return eachEntry(node, func(name string, entry *yaml.Node) error {
		handler, err := decodeHandler(entry)
		if err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
		return h.add(name, handler)
	})
}

// handlerKey names one handler in loading.origins and in errors.
func handlerKey(name string) string { return handlersKey + ": " + name }

// placeHandlers notes where a file has each handler that the command line does not replace.
func (l *loading) placeHandlers(file string, node *yaml.Node) error {
	return eachEntry(node, func(name string, entry *yaml.Node) error {
		if _, replaced := l.flagHandlers[name]; !replaced {
			l.origins[handlerKey(name)] = fmt.Sprintf("%s:%d", file, entry.Line)
		}
		return nil
	})
}

// A decoder sets one field from its value in the file.
type decoder func(*yaml.Node) error

func decodeHandler(node *yaml.Node) (Handler, error) {
	if runtime, err := scalarText(node); err == nil {
		return shortHandler(runtime), nil
	}
	var h Handler
	fields := map[string]decoder{
		"type":                  decodeScalar(&h.Type, asText),
		"binary":                decodeScalar(&h.Binary, asText),
		"snapshotter":           decodeScalar(&h.Snapshotter, asText),
		"runtime-path":          decodeScalar(&h.RuntimePath, optional(parseAbsolute)),
		"pod-annotations":       decodePatterns(&h.PodAnnotations),
		"container-annotations": decodePatterns(&h.ContainerAnnotations),
		noHostDevicesKey:        decodeScalar(&h.NoHostDevices, parseBool),
		allDevicesAllowedKey:    decodeScalar(&h.AllDevicesAllowed, parseBool),
		"cgroup-writable":       decodeScalar(&h.CgroupWritable, parseBool),
		"base-runtime-spec":     h.decodeBaseSpec,
		// Their meaning depends on the type, which may come after them.
		optionsKey: func(*yaml.Node) error { return nil },
	}
	given := map[string]*yaml.Node{}
	err := eachEntry(node, func(key string, value *yaml.Node) error {
		if fields[key] == nil {
			return unknownKey(key, slices.Sorted(maps.Keys(fields)))
		}
		given[key] = value
		return under(key, fields[key](value))
	})
	switch {
	case err != nil:
		return h, err
	case h.AllDevicesAllowed && !h.NoHostDevices:
		return h, at(given[allDevicesAllowedKey], fmt.Errorf("%s: set %s too", allDevicesAllowedKey, noHostDevicesKey))
	case given[optionsKey] != nil:
		err = under(optionsKey, h.decodeOptions(given[optionsKey]))
	}
	return h, err
}

// under names the key whose value err, which may be nil, is about.
func under(key string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", key, err)
}

func decodeScalar[T any](target *T, parse func(string) (T, error)) decoder {
	return func(node *yaml.Node) error {
		text, err := scalarText(node)
		if err == nil {
			*target, err = parse(text)
		}
		return err
	}
}

func decodePatterns(target *[]string) decoder {
	return func(node *yaml.Node) error {
		return setList(&list{target: target, kind: "patterns", parse: parsePattern}, node)
	}
}

func asText(given string) (string, error) { return given, nil }

func parseAbsolute(given string) (string, error) {
	if !filepath.IsAbs(given) {
		return "", fmt.Errorf("%q is not an absolute path", given)
	}
	return given, nil
}

func parsePattern(given string) (string, error) {
	if _, err := path.Match(given, ""); err != nil || given == "" {
		return "", fmt.Errorf("%q is not a pattern, such as io.katacontainers.*", given)
	}
	return given, nil
}

// reviewHandlers checks what depends on the backend, or on more than one file.
func (l *loading) reviewHandlers() error {
	config := l.config
	warn := func(name, format string, args ...any) {
		config.Warnings = append(config.Warnings, fmt.Sprintf("%s: %q: ", handlersKey, name)+fmt.Sprintf(format, args...))
	}
	for _, name := range slices.Sorted(maps.Keys(config.RuntimeHandlers)) {
		handler := config.RuntimeHandlers[name]
		if name == "" && config.DefaultRuntimeHandler != "" {
			warn(name, "no new pod uses it, since default-runtime-handler is %s", config.DefaultRuntimeHandler)
		}
		if config.Backend == Docker {
			for _, ignored := range handler.ignoredOnDocker(name) {
				warn(name, "%s has no effect on the docker backend: %s", ignored.key, ignored.instead)
			}
		} else if handler.Binary != "" && !handler.usesRuncShim() {
			return l.refuse(handlerKey(name), fmt.Errorf("binary: only the type %s runs one (for another shim's path, set runtime-path)", runcShim))
		} else if _, set := handler.Options["SystemdCgroup"]; set && handler.usesRuncShim() {
			warn(name, "the option SystemdCgroup has no effect: cgroup-driver decides that for every handler")
		}
	}
	// Only the daemon knows Docker's runtimes, so there the backend checks the default.
	known := slices.Sorted(maps.Keys(config.RuntimeHandlers))
	known = append(slices.DeleteFunc(known, func(name string) bool { return name == "" || name == runcHandler }), runcHandler)
	if name := config.DefaultRuntimeHandler; config.Backend == Containerd && name != "" && !slices.Contains(known, name) {
		return l.refuse("default-runtime-handler", fmt.Errorf("%q is not in %s (the handlers are %s)", name, handlersKey, strings.Join(known, ", ")))
	}
	return nil
}

// ignoredKey is a key of a handler that Docker ignores, and what does its job there.
type ignoredKey struct{ key, instead string }

func (h Handler) ignoredOnDocker(name string) (ignored []ignoredKey) {
	if name == "" {
		name = "NAME"
	}
	add := func(isSet bool, key, instead string) {
		if isSet {
			ignored = append(ignored, ignoredKey{key, "set " + strings.ReplaceAll(instead, "NAME", name) + " in daemon.json"})
		}
	}
	add(h.Type != "", "type", `"runtimes.NAME.runtimeType"`)
	add(h.RuntimePath != "", "runtime-path", `"runtimes.NAME.runtimeType" to the shim's path`)
	add(h.Binary != "", "binary", `"runtimes.NAME.path"`)
	add(len(h.Options) > 0, optionsKey, `"runtimes.NAME.options"`)
	add(h.Snapshotter != "", "snapshotter", `"storage-driver", for every runtime,`)
	add(h.BaseRuntimeSpec != "", "base-runtime-spec", `"default-ulimits" for rlimits, or "runtimes.NAME.path" to a runtime that edits the spec,`)
	return ignored
}
