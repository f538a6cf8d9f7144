package convert

import (
	"encoding/base64"
	"encoding/json"
	"maps"
	"net/url"
	"slices"
	"strings"
)

const (
	dockerHub     = "docker.io"
	dockerHubHost = "registry-1.docker.io"
)

// dockerLogin is an entry of "auths" in Docker's config.json.
type dockerLogin struct {
	Auth          string `json:"auth,omitempty"`
	IdentityToken string `json:"identitytoken,omitempty"`
}

// convertLogins moves the logins in config.toml to a file that only root can read.
func (d *draft) convertLogins(r registry) error {
	logins := map[string]dockerLogin{}
	add := func(old, host string, l login) {
		switch {
		case l == login{}:
		case !isHost(host), host == dockerHub, host == "index."+dockerHub:
			// criserver would use it, and a login that has gone stale would then fail pulls that work today.
			d.drop(old, "", "the plugin never used it: it looks for a login under the host that it connects to, which for Docker Hub is "+dockerHubHost)
		case l.Username != "":
			logins[host] = dockerLogin{Auth: base64.StdEncoding.EncodeToString([]byte(l.Username + ":" + l.Password))}
		case l.IdentityToken != "":
			logins[host] = dockerLogin{IdentityToken: l.IdentityToken}
		case isBasicAuth(l.Auth):
			logins[host] = dockerLogin{Auth: l.Auth}
		default:
			d.drop(old, "", "it has no username, no identitytoken, and no auth that is the base64 of username:password")
		}
	}
	for _, host := range slices.Sorted(maps.Keys(r.Configs)) {
		add(dotted("registry", "configs", host, "auth"), host, r.Configs[host].Auth)
	}
	for _, address := range slices.Sorted(maps.Keys(r.Auths)) {
		host := address
		if parsed, err := url.Parse(address); err == nil && parsed.Host != "" {
			host = parsed.Host
		}
		add(dotted("registry", "auths", address), host, r.Auths[address])
	}
	if len(logins) == 0 {
		return nil
	}
	content, err := json.MarshalIndent(map[string]map[string]dockerLogin{"auths": logins}, "", "  ")
	file := File{Path: d.beside("credentials.json"), Content: append(content, '\n'), Mode: 0o600, Secret: true}
	d.Files = append(d.Files, file)
	d.settings["global-credentials-file"] = file.Path
	return err
}

func isBasicAuth(encoded string) bool {
	decoded, err := base64.StdEncoding.DecodeString(encoded)
	return err == nil && strings.Index(string(decoded), ":") > 0
}

// isHost is true of a host with or without a port, and so of a name that is safe for a directory.
func isHost(name string) bool {
	parsed, err := url.Parse("//" + name)
	return err == nil && parsed.Host == name && strings.Trim(name, ".") != "" && !strings.Contains(name, "*")
}
