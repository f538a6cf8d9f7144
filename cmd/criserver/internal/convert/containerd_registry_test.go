package convert

import (
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/config"
	registryfiles "github.com/criserver/criserver/internal/registry"
)

func convertRegistry(t *testing.T, keys string) (*Result, *config.Config) {
	t.Helper()
	target := newTarget(t, config.Containerd)
	result, err := convertSection(t, target, "[plugins.\""+criSection+"\".registry]\n"+keys)
	require.NoError(t, err)
	return result, install(t, result, target)
}

// endpoints describes where criserver's pulls from a registry would go. It connects to nothing.
func endpoints(t *testing.T, loaded *config.Config, name string) (described []string) {
	t.Helper()
	found, err := registryfiles.ReadEndpoints(t.Context(), loaded.ContainerdHostsDirs, name, nil)
	require.NoError(t, err)
	require.NoError(t, found.Ignored)
	for _, host := range found.Hosts {
		words := []string{host.Scheme + "://" + host.Host + host.Path}
		if transport, ok := host.Client.Transport.(*http.Transport); ok && transport.TLSClientConfig.InsecureSkipVerify {
			words = append(words, "unverified")
		}
		described = append(described, strings.Join(append(words, host.Header["X-Token"]...), " "))
	}
	return described
}

func TestMirrorsKeepThePluginsOrder(t *testing.T) {
	result, loaded := convertRegistry(t, `
		mirrors."docker.io".endpoint = ["https://z.example.com", "a.example.com:5000", "https://z.example.com/", "https://u:`+secret+`@b.example.com/cache/hub"]
		mirrors."plain.example.com:5000".endpoint = ["localhost:5000", "http://plain.example.com:5000"]
		mirrors."direct.example.com".endpoint = []
		mirrors."*".endpoint = ["https://all.example.com/v2/any"]
		mirrors."https://url.example.com".endpoint = ["https://unused.example.com"]
		mirrors."..".endpoint = ["https://unused.example.com"]
		configs."a.example.com:5000".tls.insecure_skip_verify = true
		configs."plain.example.com:5000".tls.insecure_skip_verify = true
		configs."own.example.com".tls.insecure_skip_verify = true`)
	for name, want := range map[string][]string{
		"docker.io": {
			"https://z.example.com/v2", "https://a.example.com:5000/v2 unverified", "https://b.example.com/cache/hub", "https://registry-1.docker.io/v2",
		},
		"plain.example.com:5000": {"http://localhost:5000/v2", "http://plain.example.com:5000/v2"},
		"direct.example.com":     {"https://direct.example.com/v2"},
		"own.example.com":        {"https://all.example.com/v2/any", "https://own.example.com/v2 unverified"},
		"quay.io":                {"https://all.example.com/v2/any", "https://quay.io/v2"},
	} {
		assert.Equal(t, want, endpoints(t, loaded, name), name)
	}
	assert.Equal(t, []string{`registry.mirrors.".."`, `registry.mirrors."https://url.example.com"`}, droppedNames(result))
}

func TestHeadersGoToEveryEndpoint(t *testing.T) {
	_, loaded := convertRegistry(t, `
		headers.X-Token = ["`+secret+`"]
		mirrors."quay.io".endpoint = ["https://a.example.com", "https://b.example.com"]`)
	assert.Equal(t, []string{"https://a.example.com/v2 " + secret, "https://b.example.com/v2 " + secret, "https://quay.io/v2 " + secret},
		endpoints(t, loaded, "quay.io"))
	assert.Equal(t, []string{"https://ghcr.io/v2 " + secret}, endpoints(t, loaded, "ghcr.io"))
}

func TestCertificatesAreCarried(t *testing.T) {
	_, loaded := convertRegistry(t, `configs."own.example.com".tls = {ca_file = "/pki/ca.pem", cert_file = "/pki/me.pem", key_file = "/pki/me.key"}`)
	content, err := os.ReadFile(filepath.Join(loaded.ContainerdHostsDirs[0], "own.example.com/hosts.toml"))
	require.NoError(t, err)
	assert.Contains(t, string(content), "ca = '/pki/ca.pem'\nclient = [['/pki/me.pem', '/pki/me.key']]\n")
	_, err = registryfiles.ReadEndpoints(t.Context(), loaded.ContainerdHostsDirs, "own.example.com", nil)
	assert.ErrorContains(t, err, `unable to read CA cert "/pki/ca.pem"`)
}

func TestLoginsAreCarried(t *testing.T) {
	result, loaded := convertRegistry(t, `
		config_path = "/etc/containerd/certs.d"
		configs."registry-1.docker.io".auth = {username = "hub", password = "`+secret+`:x"}
		configs."token.example.com".auth = {identitytoken = "`+secret+`"}
		configs."both.example.com".auth = {username = "loses", password = "x"}
		auths."https://both.example.com" = {auth = "dXNlcjpodW50ZXIy"}
		configs."docker.io".auth = {username = "stale", password = "`+secret+`"}
		configs."bad.example.com".auth = {auth = "`+secret+`"}`)
	for host, want := range map[string]backend.Credentials{
		"registry-1.docker.io": {Username: "hub", Password: secret + ":x"},
		"token.example.com":    {IdentityToken: secret},
		"both.example.com":     {Username: "user", Password: secret},
		"bad.example.com":      {},
	} {
		got, err := registryfiles.Lookup(t.Context(), loaded.GlobalCredentialsFile, host, "app")
		require.NoError(t, err)
		assert.Equal(t, want, got, host)
	}
	assert.True(t, result.Files[1].Secret)
	assert.Equal(t, []string{`registry.configs."bad.example.com".auth`, `registry.configs."docker.io".auth`}, droppedNames(result))
}

func TestLoginsInOddPlacesAreHidden(t *testing.T) {
	result, err := convertSection(t, newTarget(t, config.Docker), `
		registry.mirrors."quay.io".endpoint = ["user:`+secret+`@mirror.example"]
		registry.auths."https://u:`+secret+`@docker.io".username = "u"
		registry.auths.'u:"@`+secret+`@b.example'.username = "u"
		other_image = "example.com/a:1@sha256:00"`)
	require.NoError(t, err)
	values := map[string]string{}
	for _, dropped := range result.Dropped {
		values[dropped.Setting] = dropped.Value
	}
	assert.Equal(t, map[string]string{
		`registry.mirrors."quay.io".endpoint`:    "",
		`registry.auths."https://***@docker.io"`: "",
		`registry.auths."***@b.example"`:         "",
		"other_image":                            "example.com/a:1@sha256:00",
	}, values)
}

func TestAMistypedPasswordIsHidden(t *testing.T) {
	binary := script(t, `echo "containerd: (4, 2): Can't convert 12345678(int64) to string" >&2; exit 1`)
	_, err := Containerd{Binary: binary}.print(t.Context(), "config", "dump")
	assert.ErrorContains(t, err, "exit status 1: containerd: (4, 2): Can't convert ***(int64) to string")
}
