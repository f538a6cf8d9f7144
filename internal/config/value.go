package config

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/pflag"
)

// The types, as --help shows them, of the settings that must be absolute in the file.
const pathType, pathsType = "path", "paths"

// scalar is a pflag.Value with its own parser. pflag's stock values check no range, and their errors name no fix.
type scalar[T any] struct {
	target *T
	kind   string
	parse  func(string) (T, error)
	format func(T) string
}

func (s *scalar[T]) Type() string   { return s.kind }
func (s *scalar[T]) String() string { return s.format(*s.target) }

func (s *scalar[T]) Set(text string) (err error) {
	*s.target, err = s.parse(strings.TrimSpace(text))
	return err
}

func text(target *string, kind string, parse func(string) (string, error)) pflag.Value {
	return &scalar[string]{target, kind, parse, func(s string) string { return s }}
}

func choice(target *string, valid ...string) pflag.Value {
	return text(target, "string", func(given string) (string, error) {
		if lower := strings.ToLower(given); slices.Contains(valid, lower) {
			return lower, nil
		}
		named := slices.DeleteFunc(slices.Clone(valid), func(s string) bool { return s == "" })
		return "", fmt.Errorf("%q is not one of %s (nearest: %s)", given, strings.Join(named, ", "), nearest(given, named))
	})
}

// switchOrAuto takes any spelling of a boolean too, since YAML tools rewrite a bare on or off as true or false.
func switchOrAuto(target *string) pflag.Value {
	return text(target, "string", func(given string) (string, error) {
		switch on, err := parseBool(given); {
		case strings.EqualFold(given, SELinuxAuto):
			return SELinuxAuto, nil
		case err != nil:
			return "", fmt.Errorf("%q is not one of auto, on, off", given)
		case on:
			return SELinuxOn, nil
		}
		return SELinuxOff, nil
	})
}

func duration(target *time.Duration) pflag.Value {
	return &scalar[time.Duration]{target, "duration", parseDuration, time.Duration.String}
}

func boolVar(flags *pflag.FlagSet, target *bool, name, usage string) {
	flags.VarPF(&scalar[bool]{target, "bool", parseBool, strconv.FormatBool}, name, "", usage).NoOptDefVal = "true"
}

// list is a pflag.Value that is comma-separated, and may be repeated. The first use replaces the default.
type list struct {
	target *[]string
	kind   string
	parse  func(string) (string, error)
	// key, if set, returns the part of an item that no other may share.
	key      func(string) string
	replaced bool
}

func paths(target *[]string) pflag.Value {
	return &list{target: target, kind: pathsType, parse: parsePath}
}

func (l *list) Type() string   { return l.kind }
func (l *list) String() string { return strings.Join(*l.target, ",") }

func (l *list) Set(text string) error {
	if !l.replaced {
		*l.target, l.replaced = nil, true
	}
	for _, item := range splitList(text) {
		if err := l.add(item); err != nil {
			return err
		}
	}
	return nil
}

func (l *list) add(item string) error {
	parsed, err := l.parse(item)
	if err == nil && l.key != nil && slices.ContainsFunc(*l.target, func(other string) bool { return l.key(other) == l.key(parsed) }) {
		return fmt.Errorf("%s is given twice", l.key(parsed))
	}
	*l.target = append(*l.target, parsed)
	return err
}

func splitList(text string) []string {
	var items []string
	for item := range strings.SplitSeq(text, ",") {
		if item = strings.TrimSpace(item); item != "" {
			items = append(items, item)
		}
	}
	return items
}
