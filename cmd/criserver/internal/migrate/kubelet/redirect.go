package kubelet

import (
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/criserver/criserver/cmd/criserver/internal/migrate/node"
)

// CrictlFile is crictl's configuration.
const CrictlFile = "/etc/crictl.yaml"

// Redirection is the change of kubelet's endpoint.
type Redirection struct {
	// Edits has the new content of each file that changes. All but the endpoint stays as it was, byte for byte.
	Edits map[string]*node.Content
	// Sources are all the files that could name the endpoint, now or after kubeadm has moved it.
	Sources []string
	// Kubeadm is set if kubeadm has set this kubelet up.
	Kubeadm bool
}

// What comes before an endpoint, in each kind of file.
const (
	afterFlag     = `--(?:container[-_]runtime|image[-_]service)[-_]endpoint(?:=|["']?[\s\\]+)["']?`
	afterVariable = `(?:^|[\s"'=\x{feff}])[A-Z][A-Z0-9_]*=["']?`
	afterKey      = `(?:containerRuntimeEndpoint|imageServiceEndpoint|runtime-endpoint|image-endpoint)["']?\s*:\s*["']?`
)

var (
	inUnit = regexp.MustCompile(`((?:` + afterFlag + `)|(?:` + afterVariable + `))((?:unix://)?/[^\s"'\\]+)`)
	inYAML = regexp.MustCompile(`(` + afterKey + `)((?:unix://)?/[^\s"',}]+)`)
	// execStart matches a command, with the lines that continue it, up to its last character.
	execStart = regexp.MustCompile(`(?m)^[ \t]*ExecStart[ \t]*=[ \t]*\S(?:.*\\\r?\n)*[^\r\n]*`)
)

// editor collects the edits of one redirection.
type editor struct {
	Redirection
	files    node.Files
	from, to string
}

// Redirect returns the edits that give kubelet and crictl an endpoint. It changes every file that names the present
// one, and not only the one that wins, so that the old endpoint does not return when kubeadm drops a flag.
func (k *Kubelet) Redirect(files node.Files, unit node.Unit, endpoint string) (*Redirection, error) {
	e := &editor{Redirection: Redirection{Edits: map[string]*node.Content{}}, files: files, from: k.Endpoint, to: endpoint}
	environment, err := e.expand(unit.EnvironmentFiles)
	if err != nil {
		return nil, err
	}
	e.Kubeadm = slices.ContainsFunc(environment, func(path string) bool { return filepath.Base(path) == "kubeadm-flags.env" })
	for _, path := range environment {
		if err := e.replace(inUnit, path, path); err != nil {
			return nil, err
		}
	}
	for _, path := range unit.Files {
		if err := e.replace(inUnit, path, override(unit, path)); err != nil {
			return nil, err
		}
	}
	_, flagged := k.process.Flag(endpointFlag)
	if flagged && len(e.Edits) == 0 {
		return nil, fmt.Errorf("kubelet has --%s=%s, but none of %s says so (if a script adds the flag, move it to the unit; if you have edited them, restart kubelet)",
			endpointFlag, k.Endpoint, strings.Join(slices.Concat(unit.Files, environment), ", "))
	}
	// kubeadm copies the endpoint from instance-config.yaml into the main file at each upgrade.
	for _, path := range slices.Concat(k.configFiles, []string{filepath.Join(k.Directory, "instance-config.yaml"), CrictlFile}) {
		if err := e.replace(inYAML, path, path); err != nil {
			return nil, err
		}
	}
	switch {
	case flagged:
	case k.keyed && e.Edits[k.Origin] == nil:
		err = fmt.Errorf("%s: %s cannot be edited in this form (write it on one line, as %[2]s: %s)", k.Origin, endpointKey, k.Endpoint)
	case k.keyed:
	case len(k.configFiles) > 0:
		err = e.addKey(k.configFiles[0])
	default:
		err = e.addFlag(unit)
	}
	return &e.Redirection, err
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

// replace swaps the endpoint wherever the pattern's second group names it outside a comment.
func (e *editor) replace(pattern *regexp.Regexp, source, target string) error {
	e.Sources = append(e.Sources, target)
	content, err := e.files.Read(source)
	if err != nil || content == nil {
		return err
	}
	data := content.Data
	for _, match := range slices.Backward(pattern.FindAllSubmatchIndex(content.Data, -1)) {
		start, end := match[4], match[5]
		if node.SameSocket(string(data[start:end]), e.from) && !inComment(string(data[:start])) {
			data = slices.Concat(data[:start], []byte(e.to), data[end:])
			e.Edits[target] = &node.Content{Data: data, Mode: content.Mode}
		}
	}
	return nil
}

func inComment(before string) bool {
	line := strings.TrimLeft(before[strings.LastIndexByte(before, '\n')+1:], " \t\ufeff")
	return strings.HasPrefix(line, "#") || strings.HasPrefix(line, ";")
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
			data := slices.Insert(slices.Clone(content.Data), command[1], []byte(" --"+endpointFlag+"="+e.to)...)
			e.Edits[target] = &node.Content{Data: data, Mode: content.Mode}
			return nil
		}
	}
	return fmt.Errorf("%s has no command to which a flag can be added (give kubelet --%s=%s, and restart it)", unit.Name, endpointFlag, e.from)
}

// current returns a file with the edits so far.
func (e *editor) current(source, target string) (*node.Content, error) {
	if edited := e.Edits[target]; edited != nil {
		return edited, nil
	}
	content, err := e.files.Read(source)
	if err == nil && content == nil {
		err = fmt.Errorf("%s does not exist (run systemctl daemon-reload, and restart kubelet)", source)
	}
	return content, err
}
