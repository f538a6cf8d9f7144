package contract

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

func TestContainerdHostsDirectories(t *testing.T) {
	testbed.OnlyOn(t, testbed.Containerd, "Docker reads no hosts.toml of ours")
	n := testbed.Use(t)
	first, second := t.TempDir(), t.TempDir()
	n.Server.Reconfigure("--containerd-hosts-dir=" + first + "," + second)
	write := func(t *testing.T, root, host, name, text string) {
		t.Helper()
		require.NoError(t, os.MkdirAll(filepath.Join(root, host), 0o755))
		require.NoError(t, os.WriteFile(filepath.Join(root, host, name), []byte(text), 0o600))
		t.Cleanup(func() { assert.NoError(t, os.RemoveAll(filepath.Join(root, host))) })
	}
	pull := func(ref string, auth *runtimeapi.AuthConfig) error {
		_, err := n.Images.PullImage(t.Context(), &runtimeapi.PullImageRequest{Image: &runtimeapi.ImageSpec{Image: ref}, Auth: auth})
		return err
	}
	mirrorAt := func(address string) string {
		return fmt.Sprintf("[host.%q]\ncapabilities = [\"pull\", \"resolve\"]\n", address)
	}

	t.Run("a CA in hosts.toml", func(t *testing.T) {
		ref := n.Registry.Push("hosts-ca:1", testbed.ImageSpec{}).On(testbed.PrivateCAHost)
		require.ErrorContains(t, pull(ref, nil), "certificate")
		write(t, second, testbed.PrivateCAHost, "hosts.toml", fmt.Sprintf("ca = %q\n", n.Registry.PrivateCAFile()))
		assert.NoError(t, pull(ref, nil))
	})

	t.Run("a CA in Docker's layout", func(t *testing.T) {
		certificate, err := os.ReadFile(n.Registry.PrivateCAFile())
		require.NoError(t, err)
		write(t, first, testbed.PrivateCAHost, "ca.crt", string(certificate))
		assert.NoError(t, pull(n.Registry.Push("hosts-crt:1", testbed.ImageSpec{}).On(testbed.PrivateCAHost), nil))
	})

	t.Run("a mirror serves the image under its own name", func(t *testing.T) {
		var requests atomic.Int32
		proxy := &httputil.ReverseProxy{Rewrite: func(request *httputil.ProxyRequest) {
			requests.Add(1)
			request.SetURL(&url.URL{Scheme: "https", Host: testbed.RegistryHost})
		}}
		mirror := httptest.NewServer(proxy)
		defer mirror.Close()
		// The node does not trust the registry itself, so only the mirror can have served it.
		write(t, first, testbed.PrivateCAHost, "hosts.toml", mirrorAt(mirror.URL))
		ref := n.Registry.Push("hosts-mirror:1", testbed.ImageSpec{}).On(testbed.PrivateCAHost)
		require.NoError(t, pull(ref, nil))
		assert.Positive(t, requests.Load())
		reply, err := n.Images.ImageStatus(t.Context(), &runtimeapi.ImageStatusRequest{Image: &runtimeapi.ImageSpec{Image: ref}})
		require.NoError(t, err)
		assert.Equal(t, []string{ref}, reply.GetImage().GetRepoTags())
	})

	t.Run("a mirror gets no credentials, and the registry is tried after it", func(t *testing.T) {
		var requests, authorized atomic.Int32
		mirror := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			requests.Add(1)
			if r.Header.Get("Authorization") != "" {
				authorized.Add(1)
			}
			w.Header().Set("WWW-Authenticate", `Basic realm="mirror"`)
			w.WriteHeader(http.StatusUnauthorized)
		}))
		defer mirror.Close()
		image := n.Registry.Push("hosts-login:1", testbed.ImageSpec{})
		for host, auth := range map[string]*runtimeapi.AuthConfig{
			testbed.BasicAuthHost:  {Username: testbed.Username, Password: testbed.Password},
			testbed.BearerAuthHost: {RegistryToken: testbed.RegistryToken},
		} {
			write(t, first, host, "hosts.toml", mirrorAt(mirror.URL))
			assert.NoError(t, pull(image.On(host), auth))
		}
		assert.Positive(t, requests.Load())
		assert.Zero(t, authorized.Load())
	})
}
