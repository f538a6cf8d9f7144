package convert

import (
	"bytes"
	"cmp"
	"fmt"
	"maps"
	"net/url"
	"path/filepath"
	"slices"
	"strings"

	"github.com/containerd/containerd/v2/core/remotes/docker"
	"github.com/pelletier/go-toml/v2"
)

// anyRegistry is the name in mirrors for all that have no entry.
const anyRegistry = "*"

// hostEntry is one endpoint in a hosts.toml.
type hostEntry struct {
	Server       string              `toml:"server,omitempty"`
	Capabilities []string            `toml:"capabilities,omitempty"`
	OverridePath bool                `toml:"override_path,omitempty"`
	SkipVerify   bool                `toml:"skip_verify,omitempty"`
	CA           string              `toml:"ca,omitempty"`
	Client       [][]string          `toml:"client,omitempty"`
	Header       map[string][]string `toml:"header,omitempty"`
}

// convertHosts keeps the operator's hosts.toml files, or else writes some for the mirrors, TLS settings and headers.
func (d *draft) convertHosts(r registry, isV1 bool) error {
	if d.onDocker() {
		return nil
	}
	dirs := r.ConfigPath
	if dirs == "" && !isV1 && len(r.Mirrors) == 0 {
		dirs = "/etc/containerd/certs.d:/etc/docker/certs.d"
	}
	// With no directory the list is empty, and not the default: files there that the plugin never read would take effect.
	d.settings["containerd-hosts-dir"] = pathList(filepath.SplitList(dirs))
	for _, name := range r.inlineNames() {
		old := r.settingOf(name)
		switch {
		case dirs != "":
			d.drop(old, "", "put it in the hosts.toml files under "+dirs+", which are not rewritten")
		case name != anyRegistry && !isHost(name):
			d.drop(old, "", "the plugin never used it, since its name is not a registry's host")
		default:
			content, err := r.hostsFile(name)
			if err != nil {
				return fmt.Errorf("containerd's %s: %w", old, err)
			}
			root := d.beside("certs.d")
			file := File{Path: filepath.Join(root, strings.Replace(name, anyRegistry, "_default", 1), "hosts.toml"), Content: content, Mode: 0o644}
			if len(r.Headers) > 0 { // One may hold a token.
				file.Mode, file.Secret = 0o600, true
			}
			d.Files = append(d.Files, file)
			d.settings["containerd-hosts-dir"] = root
		}
	}
	return nil
}

// inlineNames lists the registries that need a hosts.toml.
func (r registry) inlineNames() []string {
	names := slices.Collect(maps.Keys(r.Mirrors))
	for host, settings := range r.Configs {
		if host == dockerHubHost {
			host = dockerHub
		}
		if settings.TLS != (tlsSettings{}) {
			names = append(names, host)
		}
	}
	if len(r.Headers) > 0 {
		names = append(names, anyRegistry)
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// settingOf names the setting for which a registry is among the inlineNames.
func (r registry) settingOf(name string) string {
	if _, found := r.Mirrors[name]; found {
		return dotted("registry", "mirrors", name)
	} else if name == anyRegistry {
		return "registry.headers"
	}
	return dotted("registry", "configs", name, "tls")
}

// hostsFile gives the endpoints in the plugin's order: the mirrors, and then the registry unless it is among them.
func (r registry) hostsFile(name string) ([]byte, error) {
	mirrors, err := r.mirrorsOf(name)
	if err != nil {
		return nil, err
	}
	// The top of the file describes the endpoint that is tried last.
	last := r.entry(&url.URL{Host: name})
	if name == dockerHub {
		last = r.entry(&url.URL{Host: dockerHubHost})
	}
	if slices.ContainsFunc(mirrors, func(mirror *url.URL) bool { return mirror.Host == name }) {
		final := mirrors[len(mirrors)-1]
		mirrors, last = mirrors[:len(mirrors)-1], r.entry(final)
		last.Server = final.String()
	}
	out := bytes.NewBufferString("# Made by `criserver migrate` from the registry settings of containerd's CRI plugin.\n")
	if err := toml.NewEncoder(out).Encode(last); err != nil {
		return nil, err
	}
	// One at a time, since the encoder would sort them.
	for _, mirror := range mirrors {
		entry := r.entry(mirror)
		entry.Capabilities = []string{"pull", "resolve"}
		fmt.Fprintf(out, "\n[%s]\n", dotted("host", mirror.String()))
		if err := toml.NewEncoder(out).SetTablesInline(true).Encode(entry); err != nil {
			return nil, err
		}
	}
	return out.Bytes(), nil
}

func (r registry) mirrorsOf(name string) (mirrors []*url.URL, err error) {
	entry, found := r.Mirrors[name]
	if !found {
		entry = r.Mirrors[anyRegistry]
	}
	for i, endpoint := range entry.Endpoints {
		hasScheme := strings.Contains(endpoint, "://")
		if !hasScheme {
			endpoint = "https://" + endpoint
		}
		parsed, err := url.Parse(endpoint)
		if err != nil || parsed.Host == "" {
			return nil, fmt.Errorf("endpoint %d is not a URL, such as https://mirror.example.com", i+1) // Its text may hold a password.
		}
		if !hasScheme && docker.IsLocalhost(parsed.Host) {
			parsed.Scheme = "http"
		}
		// The plugin ignores the rest, such as a login.
		mirror := &url.URL{Scheme: parsed.Scheme, Host: parsed.Host, Path: strings.TrimRight(parsed.Path, "/")}
		if !slices.ContainsFunc(mirrors, func(other *url.URL) bool { return *other == *mirror }) {
			mirrors = append(mirrors, mirror)
		}
	}
	return mirrors, nil
}

func (r registry) entry(endpoint *url.URL) hostEntry {
	// The plugin adds /v2 only to an endpoint with no path, and hosts.toml to any.
	entry := hostEntry{Header: r.Headers, OverridePath: endpoint.Path != "" && !strings.HasSuffix(endpoint.Path, "/v2")}
	// With TLS settings, hosts.toml would try HTTPS first.
	if tls := r.Configs[endpoint.Host].TLS; endpoint.Scheme != "http" {
		entry.SkipVerify, entry.CA = tls.SkipVerify, fromRoot(tls.CA)
		if tls.Cert != "" {
			entry.Client = [][]string{{fromRoot(tls.Cert), fromRoot(cmp.Or(tls.Key, tls.Cert))}}
		}
	}
	return entry
}
