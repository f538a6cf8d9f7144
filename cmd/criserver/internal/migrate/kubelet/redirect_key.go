package kubelet

import (
	"fmt"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/criserver/criserver/cmd/criserver/internal/migrate/node"
)

// checkKeys fails if a key that is in force still has the old endpoint.
func (e *editor) checkKeys(k *Kubelet) error {
	for _, path := range k.configFiles {
		content, err := e.current(path, path)
		if err != nil {
			return err
		}
		var edited configuration
		if err := yaml.Unmarshal(content.Data, &edited); err != nil {
			return fmt.Errorf("%s, with the new endpoint: %w", path, err)
		}
		var key string
		switch {
		case path == k.Origin && node.SameSocket(edited.Endpoint, e.from):
			key = endpointKey
		case path == k.ImageOrigin && edited.ImageEndpoint != nil && node.SameSocket(*edited.ImageEndpoint, e.from):
			key = imageKey
		default:
			continue
		}
		return fmt.Errorf("%s: %s cannot be edited in this form (write it on one line, as %[2]s: %s)", path, key, e.from)
	}
	return nil
}

// addKey sets the endpoint in a file of YAML or JSON that leaves it at the default. It edits the text, since
// encoding the file anew would change its layout.
func (e *editor) addKey(path string) error {
	content, err := e.current(path, path)
	if err != nil {
		return err
	}
	text, hasMark := strings.CutPrefix(string(content.Data), "\ufeff")
	text = withKey(text, e.to)
	if hasMark {
		text = "\ufeff" + text
	}
	var edited configuration
	if err := yaml.Unmarshal([]byte(text), &edited); err != nil || edited.Endpoint != e.to {
		return fmt.Errorf("%s cannot be edited in this form (it must have the line %s: %s, and be UTF-8 text with LF or CRLF line ends)", path, endpointKey, e.from)
	}
	e.Edits[path] = &node.Content{Data: []byte(text), Mode: content.Mode}
	return nil
}

// withKey returns the text unchanged if it finds no place for the key.
func withKey(text, endpoint string) string {
	var document yaml.Node
	if yaml.Unmarshal([]byte(text), &document) != nil || len(document.Content) == 0 || len(document.Content[0].Content) == 0 {
		return text
	}
	root, lines := document.Content[0], strings.SplitAfter(text, "\n")
	// splice replaces some characters at a node's position.
	splice := func(at *yaml.Node, length int, with func(before string) string) string {
		if at.Line > len(lines) || at.Column-1+length > len([]rune(lines[at.Line-1])) {
			return text
		}
		line := []rune(lines[at.Line-1])
		before := string(line[:at.Column-1])
		lines[at.Line-1] = before + with(before) + string(line[at.Column-1+length:])
		return strings.Join(lines, "")
	}
	for i := 0; i < len(root.Content); i += 2 {
		// kubeadm writes the key with the value "".
		if root.Content[i].Value == endpointKey {
			return splice(root.Content[i+1], len(`""`), func(string) string { return fmt.Sprintf("%q", endpoint) })
		}
	}
	return splice(root.Content[0], 0, func(indent string) string {
		entry := endpointKey + ": " + endpoint
		if root.Style == yaml.FlowStyle {
			entry = fmt.Sprintf("%q: %q,", endpointKey, endpoint)
		}
		switch {
		case strings.TrimSpace(indent) != "":
			return entry + " "
		case strings.Contains(text, "\r\n"):
			return entry + "\r\n" + indent
		}
		return entry + "\n" + indent
	})
}
