package kubelet

import (
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/criserver/criserver/cmd/criserver/internal/migrate/node"
)

// socketInUnit captures an endpoint in a unit or an environment file.
const socketInUnit = `((?:unix://)?/[^\s"'\\]+)`

// execStart matches a command up to its last character, with the lines that continue it and the comments among those.
var execStart = regexp.MustCompile(`(?m)^[ \t]*ExecStart[ \t]*=[ \t]*\S(?:.*\\\r?\n(?:[ \t]*[#;].*\n)*)*[^\r\n]*`)

// redirectFlags changes both endpoint flags in a unit and its environment files. It fails if the process has the old
// endpoint from a flag that none of those sets.
func (e *editor) redirectFlags(process node.Process, unit node.Unit) error {
	environment, err := e.expand(unit.EnvironmentFiles)
	if err != nil {
		return err
	}
	sources, contents := slices.Concat(environment, unit.Files), map[string]*node.Content{}
	for _, source := range sources {
		target := source
		if slices.Contains(unit.Files, source) {
			target = override(unit, source)
		}
		e.Sources = append(e.Sources, target)
		if content, err := e.files.Read(source); err != nil {
			return err
		} else if content != nil {
			contents[target] = content
		}
	}
	// One variable may serve both flags, and must count for the second though it was changed for the first.
	changed := map[string]bool{}
	for _, flag := range []string{endpointFlag, imageFlag} {
		before := `--` + strings.ReplaceAll(flag, "-", "[-_]") + `(?:=|["']?[\s\\]+)["']?`
		variables, found := variablesAfter(before, contents), false
		for target, content := range contents {
			found = e.replace(target, content, regexp.MustCompile(before+socketInUnit), func(string) string { return e.to }) || found
			for _, name := range variables {
				// The flag may put unix:// before the variable, so its value keeps its form.
				assignment := regexp.MustCompile(`(?:^|[\s"'=\x{feff}])` + name + `=["']?` + socketInUnit)
				changed[name] = e.replace(target, content, assignment, func(value string) string { return inFormOf(value, e.to) }) || changed[name]
				found = found || changed[name]
			}
		}
		if value, given := process.Flag(flag); given && node.SameSocket(value, e.from) && !found {
			return fmt.Errorf("kubelet has --%s=%s, but none of %s says so (if a script adds the flag, move it to the unit; if you have edited them, restart kubelet)",
				flag, value, strings.Join(sources, ", "))
		}
	}
	return nil
}

// variablesAfter names the variables that give a flag its value. Any other that holds the socket is another program's.
func variablesAfter(flag string, contents map[string]*node.Content) (names []string) {
	reference := regexp.MustCompile(flag + `(?:unix://)?["']?\$+\{?(\w+)`)
	for _, content := range contents {
		text := string(content.Data)
		for _, match := range reference.FindAllStringSubmatchIndex(text, -1) {
			if !inComment(text[:match[0]]) {
				names = append(names, text[match[2]:match[3]])
			}
		}
	}
	return names
}

// expand resolves the wildcards that EnvironmentFile= allows.
func (e *editor) expand(patterns []string) (paths []string, err error) {
	for _, pattern := range patterns {
		matches, err := e.files.Glob(pattern)
		if err != nil {
			return nil, fmt.Errorf("EnvironmentFile=%s: %w", pattern, err)
		}
		paths = append(paths, matches...)
	}
	return paths, nil
}

// override returns where to write a unit's file or drop-in. A package's upgrade would undo an edit of its own
// file, so that gets a copy, which systemd prefers.
func override(unit node.Unit, path string) string {
	switch {
	case strings.HasPrefix(path, "/etc/"):
		return path
	case strings.HasSuffix(path, ".conf"):
		return filepath.Join(node.UnitDirectory, unit.Name+".d", filepath.Base(path))
	}
	return filepath.Join(node.UnitDirectory, unit.Name)
}

// addFlag appends the flag to the command that is in force, for a kubelet that has no configuration file.
func (e *editor) addFlag(unit node.Unit) error {
	for _, path := range slices.Backward(unit.Files) {
		target := override(unit, path)
		content, err := e.current(path, target)
		if err != nil {
			return err
		}
		if matches := execStart.FindAllIndex(content.Data, -1); len(matches) > 0 {
			command := matches[len(matches)-1]
			if words := strings.Fields(string(content.Data[command[0]:command[1]])); slices.Contains(words, "-c") {
				break // A shell would not pass the flag on.
			}
			flag := " --" + endpointFlag + "=" + e.to
			if inComment(string(content.Data[:command[1]])) {
				flag = "\n" + flag // The file ends with that comment, in the middle of the command.
			}
			data := slices.Insert(slices.Clone(content.Data), command[1], []byte(flag)...)
			e.Edits[target] = &node.Content{Data: data, Mode: content.Mode}
			return nil
		}
	}
	return fmt.Errorf("%s has no command to which a flag can be added (give kubelet --%s=%s, and restart it)", unit.Name, endpointFlag, e.from)
}
