package testbed

import (
	"bytes"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/go-containerregistry/pkg/registry"
)

// The registry serves every repository under each of these names, and under those of the public
// registries that critest and short image names lead to. All resolve to the node's loopback.
const (
	// RegistryHost needs no login.
	RegistryHost = "registry.test"
	// BasicAuthHost wants Username and Password with each request.
	BasicAuthHost = "basic.registry.test"
	// BearerAuthHost wants RegistryToken, which it gives out for Username and Password or for IdentityToken.
	BearerAuthHost = "bearer.registry.test"
	// PrivateCAHost has a certificate that the node does not trust; see [Registry.PrivateCAFile].
	PrivateCAHost = "private-ca.registry.test"
	// StorageHost is for a test to redirect downloads to, as registries do to their object stores.
	StorageHost = "storage.test"
)

var trustedHosts = []string{RegistryHost, BasicAuthHost, BearerAuthHost, StorageHost, "registry.k8s.io", "k8s.gcr.io", "gcr.io", "registry-1.docker.io"}

const (
	registryAddress = "127.0.0.1:443"
	// Go programs trust every file in this directory.
	trustedCAFile = "/etc/ssl/certs/criserver-testbed.pem"
	privateCAFile = nodeDir + "/private-ca.pem"
)

// Registry is one test's handle on the node's image registry.
type Registry struct {
	t      testing.TB
	server *registryServer
}

// PrivateCAFile is the path of the certificate that vouches for [PrivateCAHost].
func (*Registry) PrivateCAFile() string { return privateCAFile }

type registryServer struct {
	store http.Handler

	mu    sync.Mutex
	blobs map[string]*blobTraffic
	// layers maps a URL's path to the [Layer] that is served there. These bypass the store, which would keep them for good.
	layers sync.Map
}

func startRegistry() (*registryServer, error) {
	r, err := serveRegistry(registry.New(registry.Logger(log.New(io.Discard, "", 0))))
	if err != nil {
		return nil, err
	}
	return r, r.pushStandardImages()
}

// serveRegistry serves a store of images under the registry's names.
func serveRegistry(store http.Handler) (*registryServer, error) {
	trusted, err := issueCertificate(trustedCAFile, trustedHosts...)
	if err != nil {
		return nil, err
	}
	private, err := issueCertificate(privateCAFile, PrivateCAHost)
	if err != nil {
		return nil, err
	}
	if err := resolveToLoopback(append([]string{PrivateCAHost}, trustedHosts...)); err != nil {
		return nil, err
	}
	listener, err := tls.Listen("tcp", registryAddress, &tls.Config{Certificates: []tls.Certificate{trusted, private}})
	if err != nil {
		return nil, fmt.Errorf("start the registry: %w", err)
	}
	r := &registryServer{store: store, blobs: map[string]*blobTraffic{}}
	server := &http.Server{Handler: r, ErrorLog: log.New(io.Discard, "", 0)}
	go func() { _ = server.Serve(listener) }()
	return r, nil
}

func resolveToLoopback(hosts []string) error {
	line := "127.0.0.1 " + strings.Join(hosts, " ") + "\n"
	known, err := os.ReadFile("/etc/hosts")
	if err != nil || strings.Contains(string(known), line) {
		return err
	}
	file, err := os.OpenFile("/etc/hosts", os.O_WRONLY|os.O_APPEND, 0)
	if err != nil {
		return err
	}
	_, err = file.WriteString(line)
	return errors.Join(err, file.Close())
}

func (r *registryServer) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	if !admit(w, request) {
		return
	}
	_, digest, isBlob := strings.Cut(request.URL.Path, "/blobs/")
	if !isBlob || request.Method != http.MethodGet {
		r.serve(w, request)
		return
	}
	// The store refuses the open-ended range with which daemons resume. The whole blob is a valid answer.
	if _, ranged := r.layers.Load(request.URL.Path); !ranged {
		request.Header.Del("Range")
	}
	traffic := r.traffic(digest)
	download := traffic.pace(http.HandlerFunc(r.serve))
	if fault := traffic.fault.Load(); fault != nil {
		(*fault)(w, request, download)
		return
	}
	download.ServeHTTP(w, request)
}

func (r *registryServer) serve(w http.ResponseWriter, request *http.Request) {
	stored, _ := r.layers.Load(request.URL.Path)
	if layer, found := stored.(Layer); found {
		w.Header().Set("Content-Type", "application/octet-stream")
		http.ServeContent(w, request, "", time.Time{}, bytes.NewReader(layer.Blob))
		return
	}
	r.store.ServeHTTP(w, request)
}
