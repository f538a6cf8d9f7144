package registry

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"

	"github.com/containerd/containerd/v2/core/remotes/docker"
	hostsconfig "github.com/containerd/containerd/v2/core/remotes/docker/config"
	"github.com/containerd/errdefs"
	"github.com/containerd/log"
	"github.com/pelletier/go-toml/v2"
	"github.com/sirupsen/logrus"
)

// Endpoints are where a registry's images are fetched from, in the order of trial.
type Endpoints struct {
	Hosts []docker.RegistryHost
	// Ignored says why the registry's hosts.toml was not used. Like containerd, a pull then goes to the registry itself.
	Ignored error

	transports []*http.Transport
}

// KeepConnections keeps so many open between requests to each host, where net/http keeps two. Call it before any request.
func (e Endpoints) KeepConnections(count int) {
	for _, transport := range e.transports {
		transport.MaxIdleConns, transport.MaxIdleConnsPerHost = 0, count
	}
}

// Close closes the connections that were kept.
func (e Endpoints) Close() {
	for _, transport := range e.transports {
		transport.CloseIdleConnections()
	}
}

// ReadEndpoints uses the first of roots that has a directory for the registry. credentials may be nil.
func ReadEndpoints(ctx context.Context, roots []string, registry string, credentials func(host string) (username, secret string, err error)) (Endpoints, error) {
	var dir string
	for _, root := range roots {
		var err error
		if dir, err = hostsconfig.HostDirFromRoot(root)(registry); err == nil {
			break
		} else if !errdefs.IsNotFound(err) {
			return Endpoints{}, err
		}
	}
	// containerd's parser is not exported, and its caller only logs what it refuses (loadHostDir in
	// core/remotes/docker/config/hosts.go).
	var refusal loggedError
	logger := logrus.New()
	logger.SetOutput(io.Discard)
	logger.AddHook(&refusal)
	var transports []*http.Transport
	hosts, err := hostsconfig.ConfigureHosts(log.WithLogger(ctx, logrus.NewEntry(logger)), hostsconfig.HostOptions{
		HostDir:     func(string) (string, error) { return dir, nil },
		Credentials: credentials,
		UpdateClient: func(client *http.Client) error {
			if transport, plain := client.Transport.(*http.Transport); plain {
				transports = append(transports, transport)
			}
			return nil
		},
	})(registry)
	if err != nil {
		return Endpoints{}, fmt.Errorf("%s: %w", dir, err)
	}
	for i, host := range hosts {
		hosts[i].Authorizer = renewing(host, credentials)
	}
	return Endpoints{hosts, explainRefusal(filepath.Join(dir, "hosts.toml"), refusal.err), transports}, nil
}

// loggedError is a logrus hook that keeps the last error.
type loggedError struct{ err error }

func (*loggedError) Levels() []logrus.Level { return []logrus.Level{logrus.ErrorLevel} }

func (l *loggedError) Fire(entry *logrus.Entry) error {
	l.err, _ = entry.Data[logrus.ErrorKey].(error)
	return nil
}

func explainRefusal(path string, err error) error {
	if err == nil {
		return nil
	}
	if text, _ := os.ReadFile(path); bytes.HasPrefix(text, []byte(byteOrderMark)) || !isUTF8(text) {
		return fmt.Errorf("%s %w: save it as UTF-8 with no byte-order mark", path, ErrMalformed)
	}
	if located, found := errors.AsType[*toml.DecodeError](err); found {
		line, _ := located.Position()
		path = fmt.Sprintf("%s:%d", path, line)
	}
	return fmt.Errorf("%s %w: %w", path, ErrMalformed, err)
}

// URL names an endpoint for people.
func URL(host docker.RegistryHost) string {
	if host.Path == "/v2" {
		return host.Scheme + "://" + host.Host
	}
	return host.Scheme + "://" + host.Host + host.Path
}

// A HostDir is the directory of one registry.
type HostDir struct {
	Path string
	// Endpoints are for people.
	Endpoints []string
	Err       error
}

// ListHostDirs reads the directory of every registry. A root need not exist.
func ListHostDirs(ctx context.Context, roots []string) (dirs []HostDir) {
	for _, root := range roots {
		entries, err := os.ReadDir(root)
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			dirs = append(dirs, HostDir{Path: root, Err: err})
		}
		for _, entry := range entries {
			dir := HostDir{Path: filepath.Join(root, entry.Name())}
			if info, err := os.Stat(dir.Path); err != nil || !info.IsDir() {
				continue
			}
			endpoints, err := ReadEndpoints(ctx, []string{root}, entry.Name(), nil)
			dir.Err = cmp.Or(err, endpoints.Ignored)
			for _, host := range endpoints.Hosts {
				// The directory's name need not be a host's: it can be _default, or HOST_PORT_.
				if host.Host == entry.Name() {
					dir.Endpoints = append(dir.Endpoints, "the registry itself")
				} else {
					dir.Endpoints = append(dir.Endpoints, URL(host))
				}
			}
			dirs = append(dirs, dir)
		}
	}
	return dirs
}
