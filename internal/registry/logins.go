package registry

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/docker/cli/cli/config/configfile"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/jsonline"
)

const (
	dockerHub = "docker.io"
	// dockerHubKey is the name under which `docker login` stores Docker Hub.
	dockerHubKey  = "https://index.docker.io/v1/"
	byteOrderMark = "\uFEFF"
)

// Host reduces a server address, which may be a URL, to a form that can be compared.
func Host(address string) string {
	host, _ := splitAddress(address)
	return host
}

func splitAddress(address string) (host, path string) {
	host = strings.ToLower(strings.TrimSpace(address))
	if _, rest, found := strings.Cut(host, "://"); found {
		host = rest
	}
	host, path, _ = strings.Cut(host, "/")
	host = strings.TrimSuffix(host[strings.LastIndex(host, "@")+1:], ":443")
	if host == "index.docker.io" || host == "registry-1.docker.io" {
		host = dockerHub
	}
	return host, strings.Trim(path, "/")
}

// Logins are the content of a Docker config.json.
type Logins struct{ file *configfile.ConfigFile }

// ReadLogins runs no credential helper. Its errors quote nothing from the file.
func ReadLogins(path string) (*Logins, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	text = bytes.TrimPrefix(text, []byte(byteOrderMark))
	file := configfile.New(path)
	if err = file.LoadFromReader(bytes.NewReader(text)); err == nil {
		return &Logins{file}, nil
	}
	// Unlike the library's decoder, Unmarshal says where a file that is cut short ends.
	err = json.Unmarshal(text, configfile.New(path))
	cause := `it is not a Docker config.json, such as {"auths": {"HOST": {"auth": "BASE64"}}}`
	if line, found := jsonline.Of(text, err); found {
		path += fmt.Sprint(":", line)
	} else if err == nil {
		cause = `an "auth" is not the base64 of username:password`
	}
	if !isUTF8(text) {
		cause = "it is not UTF-8"
	}
	return nil, fmt.Errorf("%s %w: %s", path, ErrMalformed, cause)
}

// isUTF8 is also false for UTF-16 with no byte-order mark, whose ASCII is valid UTF-8 with zeros between.
func isUTF8(text []byte) bool { return utf8.Valid(text) && !bytes.Contains(text, []byte{0}) }

// Hosts lists the hosts that have a login or a credential helper. A helper for all hosts shows as "*".
func (l *Logins) Hosts() []string {
	var hosts []string
	for _, address := range slices.AppendSeq(slices.Collect(maps.Keys(l.file.AuthConfigs)), maps.Keys(l.file.CredentialHelpers)) {
		hosts = append(hosts, Host(address))
	}
	if l.file.CredentialsStore != "" {
		hosts = append(hosts, "*")
	}
	slices.Sort(hosts)
	return slices.Compact(hosts)
}

// Lookup returns the login that a file has for a repository on a host, or the zero value.
func Lookup(ctx context.Context, path, host, repository string) (backend.Credentials, error) {
	return lookUpIn(ctx, path, func(l *Logins) (backend.Credentials, error) {
		key, fits := l.keyFor(host, repository)
		switch {
		case fits:
			return l.get(key)
		case l.file.CredentialsStore != "":
			return l.get(usualKey(host))
		}
		// The library would fall back to the host's login for another path (fileStore.Get in docker/cli).
		return backend.Credentials{}, nil
	})
}

// LookupOnHost is Lookup for a file that serves one image. Failing a better one, a login for any path on the host will do.
func LookupOnHost(ctx context.Context, path, host, repository string) (backend.Credentials, error) {
	return lookUpIn(ctx, path, func(l *Logins) (backend.Credentials, error) {
		key, _ := l.keyFor(host, repository)
		return l.get(key)
	})
}

func lookUpIn(ctx context.Context, path string, find func(*Logins) (backend.Credentials, error)) (backend.Credentials, error) {
	// The file may name a credential helper, which the library runs with no time limit
	// (client/command.go in docker-credential-helpers).
	var credentials backend.Credentials
	done := make(chan error, 1)
	go func() {
		logins, err := ReadLogins(path)
		if err == nil {
			credentials, err = find(logins)
		}
		done <- err
	}()
	select {
	case err := <-done:
		return credentials, err
	case <-ctx.Done():
		return backend.Credentials{}, fmt.Errorf("%s, or its credential helper, gave no answer: %w", path, ctx.Err())
	}
}

func (l *Logins) get(key string) (backend.Credentials, error) {
	auth, err := l.file.GetAuthConfig(key)
	if err != nil {
		return backend.Credentials{}, fmt.Errorf("%s: the credential helper for %s: %w", l.file.Filename, Host(key), err)
	}
	// `echo user:password | base64` leaves a newline, which no password holds.
	password := strings.TrimRight(auth.Password, "\r\n")
	return backend.Credentials{Username: auth.Username, Password: password, IdentityToken: auth.IdentityToken, RegistryToken: auth.RegistryToken}, nil
}

func usualKey(host string) string {
	if Host(host) == dockerHub {
		return dockerHubKey
	}
	return host
}

// keyFor prefers a credential helper, then the longest key of the form HOST/PATH that holds the repository,
// as podman writes them, then the host's usual key, and then any other spelling of the host.
// A key that is for another path does not fit.
func (l *Logins) keyFor(host, repository string) (key string, fits bool) {
	usual := usualKey(host)
	if l.file.CredentialHelpers[usual] != "" {
		return usual, true
	}
	key, best := usual, -1
	for _, address := range slices.Sorted(maps.Keys(l.file.AuthConfigs)) {
		itsHost, path := splitAddress(address)
		rank := 0
		switch {
		case itsHost != Host(host):
			continue
		case address == usual:
			rank = 2
		case strings.HasPrefix(repository+"/", path+"/"):
			rank = 2 + len(path)
		case path == "", path == "v1", path == "v2":
			rank = 1
		}
		if rank > best {
			key, best = address, rank
		}
	}
	return key, best > 0
}
