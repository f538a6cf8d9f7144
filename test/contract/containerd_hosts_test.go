package contract

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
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

	login := &runtimeapi.AuthConfig{Username: testbed.Username, Password: testbed.Password}
	token := &runtimeapi.AuthConfig{RegistryToken: testbed.RegistryToken}
	loginFor := func(server string) *runtimeapi.AuthConfig {
		return &runtimeapi.AuthConfig{Auth: imageLogin, ServerAddress: server}
	}

	t.Run("a mirror gets the pull secret", func(t *testing.T) {
		mirror := n.Registry.Mirror(testbed.WantsLogin)
		write(t, first, testbed.PrivateCAHost, "hosts.toml", mirrorAt(mirror.URL))
		for _, auth := range []*runtimeapi.AuthConfig{login, token, loginFor(mirror.URL)} {
			assert.NoError(t, pull(imageOfSize(n, 10).On(testbed.PrivateCAHost), auth))
		}
		assertRefusal(t, pull(imageOfSize(n, 10).On(testbed.PrivateCAHost), nil), codes.Unauthenticated,
			mirror.URL+" answered 401 Unauthorized", "https://"+testbed.PrivateCAHost+" gave no answer", "certificate", "no login for "+mirror.Host)
	})

	t.Run("a secret that names the registry goes only there, after the mirror", func(t *testing.T) {
		mirror := n.Registry.Mirror(testbed.WantsLogin)
		write(t, first, testbed.BasicAuthHost, "hosts.toml", mirrorAt(mirror.URL))
		assert.NoError(t, pull(imageOfSize(n, 10).On(testbed.BasicAuthHost), loginFor("https://"+testbed.BasicAuthHost)))
		assert.Positive(t, mirror.Requests.Load())
		assert.Zero(t, mirror.Logins.Load())
	})

	t.Run("a secret follows no redirect", func(t *testing.T) {
		const signature = "signature=hunter2"
		storage := n.Registry.Mirror(testbed.WantsLogin)
		mirror := n.Registry.Mirror(func(w http.ResponseWriter, r *http.Request) bool {
			admitted := testbed.WantsLogin(w, r)
			if admitted && strings.Contains(r.URL.Path, "/blobs/") {
				http.Redirect(w, r, storage.URL+r.URL.Path+"?"+signature, http.StatusTemporaryRedirect)
				return false
			}
			return admitted
		})
		write(t, first, testbed.PrivateCAHost, "hosts.toml", mirrorAt(mirror.URL))
		for _, auth := range []*runtimeapi.AuthConfig{login, token} {
			err := pull(imageOfSize(n, 10).On(testbed.PrivateCAHost), auth)
			assertRefusal(t, err, codes.Unauthenticated, "redirected to "+storage.Host+", which answered 401")
			assert.NotContains(t, fmt.Sprint(err), signature)
		}
		assert.Zero(t, storage.Logins.Load())
	})

	t.Run("an error says what each endpoint answered", func(t *testing.T) {
		for status, code := range map[int]codes.Code{
			http.StatusUnauthorized: codes.Unauthenticated, http.StatusForbidden: codes.PermissionDenied, http.StatusNotFound: codes.NotFound,
			http.StatusTooManyRequests: codes.ResourceExhausted, http.StatusBadGateway: codes.Unknown,
		} {
			mirror := n.Registry.Mirror(testbed.Answers(status))
			write(t, first, testbed.RegistryHost, "hosts.toml", mirrorAt(mirror.URL))
			assertRefusal(t, pull(testbed.RegistryHost+"/absent:1", login), code,
				fmt.Sprint(mirror.URL, " answered ", status), "https://"+testbed.RegistryHost+" answered 404 Not Found")
		}
		assertRefusal(t, pull(testbed.BearerAuthHost+"/absent:1", nil), codes.Unauthenticated, "its token service answered 401")
	})

	t.Run("a hosts.toml that does not parse is ignored, and named", func(t *testing.T) {
		write(t, first, testbed.RegistryHost, "hosts.toml", "# a mirror\n[host.\"https://mirror.test\"\n")
		assert.NoError(t, pull(imageOfSize(n, 10).Ref, nil))
		assertRefusal(t, pull(testbed.RegistryHost+"/absent:1", nil), codes.NotFound, filepath.Join(first, testbed.RegistryHost, "hosts.toml:2"))
	})
}
