package kubelet

import (
	"cmp"
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/criserver/criserver/cmd/criserver/internal/migrate/node"
	"github.com/criserver/criserver/internal/config"
)

// CrictlFile is crictl's configuration.
const CrictlFile = "/etc/crictl.yaml"

// Redirection is the change of kubelet's endpoint.
type Redirection struct {
	// Edits has the new content of each file that changes. All but the endpoint stays as it was, byte for byte.
	Edits map[string]*node.Content
	// Sources are all the files that could name the endpoint, now or after kubeadm has moved it.
	Sources []string
}

// inYAML matches an endpoint in the configuration of kubelet or crictl.
var inYAML = regexp.MustCompile(`(?:containerRuntimeEndpoint|imageServiceEndpoint|runtime-endpoint|image-endpoint)["']?\s*:\s*["']?((?:unix://)?/[^\s"',}]+)`)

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
	if err := e.redirectFlags(k.process, unit); err != nil {
		return nil, err
	}
	// kubeadm copies the endpoint from instance-config.yaml into the main file at each upgrade.
	for _, path := range slices.Concat(k.configFiles, []string{filepath.Join(k.Directory, "instance-config.yaml"), CrictlFile}) {
		e.Sources = append(e.Sources, path)
		content, err := files.Read(path)
		if err != nil {
			return nil, err
		} else if content != nil {
			e.replace(path, content, inYAML, func(string) string { return e.to })
		}
	}
	if err := e.checkKeys(k); err != nil {
		return nil, err
	}
	var err error
	switch _, flagged := k.process.Flag(endpointFlag); {
	case flagged, k.keyed:
	case len(k.configFiles) > 0:
		err = e.addKey(k.configFiles[0])
	default:
		err = e.addFlag(unit)
	}
	return &e.Redirection, err
}

// Restore changes an endpoint back in a file that has been edited since [Kubelet.Redirect]. A bare path stays one.
func Restore(data []byte, from, to string) []byte {
	spellings := regexp.MustCompile(`(?:unix://)?(?:/var)?` + regexp.QuoteMeta(config.SocketPath(from)))
	return spellings.ReplaceAllFunc(data, func(found []byte) []byte { return []byte(inFormOf(string(found), to)) })
}

// inFormOf returns an endpoint as a bare path, if the value that it replaces is one.
func inFormOf(value, endpoint string) string {
	if strings.HasPrefix(value, "/") {
		return config.SocketPath(endpoint)
	}
	return endpoint
}

// replace swaps the old endpoint wherever the pattern's group names it outside a comment, and reports whether it did.
// The content is the target's until that has an edit.
func (e *editor) replace(target string, content *node.Content, pattern *regexp.Regexp, with func(value string) string) (replaced bool) {
	data := cmp.Or(e.Edits[target], content).Data
	for _, match := range slices.Backward(pattern.FindAllSubmatchIndex(data, -1)) {
		start, end := match[2], match[3]
		if value := string(data[start:end]); node.SameSocket(value, e.from) && !inComment(string(data[:start])) {
			data = slices.Concat(data[:start], []byte(with(value)), data[end:])
			e.Edits[target], replaced = &node.Content{Data: data, Mode: content.Mode}, true
		}
	}
	return replaced
}

func inComment(before string) bool {
	line := strings.TrimLeft(before[strings.LastIndexByte(before, '\n')+1:], " \t\ufeff")
	return strings.HasPrefix(line, "#") || strings.HasPrefix(line, ";")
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
