package config

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/pelletier/go-toml/v2"
	"go.yaml.in/yaml/v3"
)

// An optionParser returns an option's value in the type that it has in TOML.
type optionParser func(string) (any, error)

func option[T string | bool | int64](parse func(string) (T, error)) optionParser {
	return func(given string) (any, error) { return parse(given) }
}

// runcOptions are those of runc's shim (api/types/runc/options in containerd).
var runcOptions = map[string]optionParser{
	"BinaryName":    option(asText),
	"Root":          option(optional(parseAbsolute)),
	"NoPivotRoot":   option(parseBool),
	"NoNewKeyring":  option(parseBool),
	"ShimCgroup":    option(asText),
	"IoUid":         option(parseID),
	"IoGid":         option(parseID),
	"SystemdCgroup": option(parseBool),
	"CriuImagePath": option(asText),
	"CriuWorkPath":  option(asText),
	// containerd 1.x prints this one among its defaults.
	"CriuPath": option(asText),
}

// fileOptions point any other shim at its own configuration file.
var fileOptions = map[string]optionParser{
	"ConfigPath": option(optional(parseAbsolute)),
	"TypeUrl":    option(asText),
}

// misspelling is how many edits from a known option an unknown one is taken for a mistake.
const misspelling = 2

// decodeOptions takes the keys of an options table in containerd's configuration. A shim other than runc's,
// with no ConfigPath, is sent the whole table, so only it knows which keys there are.
func (h *Handler) decodeOptions(node *yaml.Node) error {
	known := fileOptions
	if h.usesRuncShim() {
		known = runcOptions
	}
	names := slices.Sorted(maps.Keys(known))
	options := map[string]any{}
	var shimsOwn error
	err := eachEntry(node, func(key string, value *yaml.Node) (err error) {
		var decoded any
		near := slices.MinFunc(names, func(a, b string) int { return optionDistance(key, a) - optionDistance(key, b) })
		switch {
		case known[key] != nil:
			err = decodeScalar(&decoded, known[key])(value)
		case h.usesRuncShim(), optionDistance(key, near) <= misspelling:
			return fmt.Errorf("unknown option %q (nearest: %s)", key, near)
		default:
			if shimsOwn == nil {
				shimsOwn = at(value, fmt.Errorf("%s would not reach the shim beside ConfigPath: put it in that file", key))
			}
			decoded, err = decodeShimsOwn(value)
		}
		if key == "BinaryName" && h.Binary != "" && decoded != "" && decoded != h.Binary {
			err = errors.New("it differs from binary: keep one of them")
		}
		options[key] = decoded
		return under(key, err)
	})
	if len(options) > 0 {
		h.Options = options
	}
	if err == nil && h.ConfigPath() != "" {
		return shimsOwn
	}
	return err
}

func optionDistance(given, name string) int {
	return editDistance(strings.NewReplacer("-", "", "_", "").Replace(strings.ToLower(given)), strings.ToLower(name))
}

// decodeShimsOwn keeps YAML's types. The value must fit TOML for the shim, and JSON for `criserver config`.
func decodeShimsOwn(node *yaml.Node) (value any, err error) {
	if err := node.Decode(&value); err != nil {
		return nil, err
	}
	_, notTOML := toml.Marshal(map[string]any{"value": value})
	_, notJSON := json.Marshal(value)
	if value == nil || notTOML != nil || notJSON != nil {
		return nil, errors.New("expected a text, a number, true or false, or a list or map of those")
	}
	return value, nil
}

func parseID(given string) (int64, error) {
	id, err := strconv.ParseUint(given, 10, 32)
	if err != nil {
		return 0, fmt.Errorf("%q is not a user's or a group's number", given)
	}
	return int64(id), nil
}

// OptionsTOML returns the options as containerd's CRI plugin encodes them, or "" if there are none.
func (h Handler) OptionsTOML() string {
	if len(h.Options) == 0 {
		return ""
	}
	table, _ := toml.Marshal(h.Options) // decodeOptions has checked each value.
	return string(table)
}

// ConfigPath returns the file that the options point the shim at, if any.
func (h Handler) ConfigPath() string {
	path, _ := h.Options["ConfigPath"].(string)
	return path
}

// RuncBinary returns the OCI runtime that runc's shim is to run, under either of its keys.
func (h Handler) RuncBinary() string {
	if name, _ := h.Options["BinaryName"].(string); name != "" && h.usesRuncShim() {
		return name
	}
	return h.Binary
}
