package convert

import (
	"cmp"
	"maps"
	"slices"
	"strings"
)

// sections are those whose keys are accounted for, each with the table that pluginKeys takes it for.
var sections = []struct {
	name   string
	prefix []string
}{
	{shortName, nil}, {criSection, nil}, {runtimeSection, nil}, {imagesSection, nil},
	{nriSection, []string{"nri"}}, {transferSection, []string{"transfer"}},
}

// setting is one key that is not a table.
type setting struct {
	section string
	path    []string
	value   string
}

// dropTheRest names each setting that is neither carried over nor at the plugin's default.
func (d *draft) dropTheRest(state *pluginState) {
	defaults := map[[2]string]string{}
	for _, s := range state.defaults.settings() {
		defaults[s.id()] = s.value
	}
	applied := map[meaning][]string{}
	for _, s := range state.effective.settings() {
		key := findKey(s.path)
		applied[s.meaning()] = append(applied[s.meaning()], s.value)
		if unset, found := defaults[s.id()]; found && sameValue(s.value, unset) || !found && isZero(s.value) {
			continue
		}
		switch {
		case key == nil:
			d.dropSetting(s, unknownKey)
		case slices.Contains(key.same, s.value):
		case d.onDocker() && s.isOfOtherRuntime(): // convertRuntimes has dropped the whole runtime.
		case d.onDocker():
			d.dropSetting(s, cmp.Or(key.onDocker, key.reason))
		default:
			d.dropSetting(s, key.reason)
		}
	}
	d.dropIgnored(state, applied)
}

const unknownKey = "criserver does not know this key"

// dropIgnored names what the files have and containerd's dump lacks: a key that is misspelt, of another version, or
// replaced by an import. It compares values, because a key may have moved in the dump.
func (d *draft) dropIgnored(state *pluginState, applied map[meaning][]string) {
	for _, file := range state.files {
		for _, s := range file.settings() {
			switch key := findKey(s.path); {
			case hasPrefix(s.path, "transfer.unpack_config"): // The dump fills in its tables, so it never compares equal.
			case key == nil:
				d.dropSetting(s, unknownKey)
			case !isZero(s.value) && !slices.Contains(applied[s.meaning()], s.value) && !slices.Contains(key.same, s.value):
				d.dropSetting(s, "the node's containerd does not apply it either, though "+file.path+" has it")
			}
		}
	}
	if state.unread != nil {
		d.differs("Keys that containerd itself ignores may be missing from this list, since %v.", state.unread)
	}
}

// dropSetting does nothing without a reason, which is the case of a key that is carried over.
func (d *draft) dropSetting(s setting, reason string) {
	if name := dotted(s.path...); reason != "" {
		d.drop(name, unlessSecret(name, s.value), reason)
	}
}

func (s setting) id() [2]string { return [2]string{s.section, dotted(s.path...)} }

// meaning is what a setting sets, wherever a version of containerd keeps it.
type meaning struct {
	key *pluginKey
	// runtime is empty for a key of the whole plugin.
	runtime string
}

func (s setting) meaning() meaning {
	m := meaning{key: findKey(s.path)}
	if table, _ := cutRuntime(s.path); table != nil {
		m.runtime = table[len(table)-1]
	}
	return m
}

func (s setting) isOfOtherRuntime() bool {
	name := s.meaning().runtime
	return name != "" && name != runcHandler
}

// settings returns the keys of the sections that concern CRI, in a fixed order.
func (doc document) settings() (all []setting) {
	var walk func(section string, path []string, table map[string]any)
	walk = func(section string, path []string, table map[string]any) {
		for _, name := range slices.Sorted(maps.Keys(table)) {
			path := append(slices.Clip(path), name)
			if inner, isTable := table[name].(map[string]any); isTable {
				walk(section, path, inner)
			} else {
				all = append(all, setting{section, path, show(table[name])})
			}
		}
	}
	for _, section := range sections {
		walk(section.name, section.prefix, doc.Plugins[section.name])
	}
	return all
}

// cutRuntime splits the path of a runtime's key after that runtime's table. The table is nil for any other path.
func cutRuntime(path []string) (table, rest []string) {
	switch {
	case hasPrefix(path, "containerd.runtimes.*"):
		return path[:3], path[3:]
	case hasPrefix(path, "containerd.default_runtime"), hasPrefix(path, "containerd.untrusted_workload_runtime"):
		return path[:2], path[2:]
	}
	return nil, path
}

// findKey returns nil for an unknown key.
func findKey(path []string) *pluginKey {
	if table, rest := cutRuntime(path); table != nil {
		path = append([]string{"RUNTIME"}, rest...)
	}
	for i, key := range pluginKeys {
		if slices.ContainsFunc(strings.Fields(key.names), func(name string) bool { return hasPrefix(path, name) }) {
			return &pluginKeys[i]
		}
	}
	return nil
}

// hasPrefix ignores case, as containerd's decoder does.
func hasPrefix(path []string, pattern string) bool {
	parts := strings.Split(pattern, ".")
	return len(path) >= len(parts) && slices.EqualFunc(parts, path[:len(parts)], func(part, key string) bool {
		return part == "*" || strings.EqualFold(part, key)
	})
}
