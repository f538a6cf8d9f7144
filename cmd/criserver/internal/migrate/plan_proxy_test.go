package migrate

import (
	"io/fs"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/internal/config"
)

// giveProxy sets variables for the daemon that pulls, and others for the programs that do not.
func (n *fakeNode) giveProxy(variables ...string) {
	other := []string{"HTTP_PROXY=http://other.example"}
	n.environments = map[string][]string{"containerd": other, "cri-dockerd": other, "dockerd": other}
	n.environments[map[oldServer]string{plugin: "containerd", criDockerd: "dockerd"}[n.from]] = variables
}

func TestTheProxyIsCarriedToTheContainerdBackend(t *testing.T) {
	on(t, []route{inPlace, {criDockerd, config.Containerd}}, func(t *testing.T, n *fakeNode) {
		n.giveProxy(`HTTPS_PROXY=http://u:hunter2%40"\$x@proxy.example`, "no_proxy=a, b", "http_proxy=", "TOKEN=1")
		require.NoError(t, n.start("criserver.service"))
		before := n.state()
		require.NoError(t, n.apply())
		_, inEffect, _ := strings.Cut(n.units["criserver.service"].proxy, "\n")
		assert.Equal(t, `HTTPS_PROXY="http://u:hunter2%40\"\\\$x@proxy.example"
no_proxy="a, b"
`, inEffect)
		assert.Equal(t, fs.FileMode(0o600), n.files[proxyFile].Mode)

		require.NoError(t, n.rollback())
		n.assertBack(before)
		assert.Empty(t, n.units["criserver.service"].proxy)
		assert.Contains(t, n.out.String(), "HTTPS_PROXY and no_proxy")
		assert.NotContains(t, n.out.String(), "hunter2")
	})
}

func TestAProxyThatIsNotCarriedIsNamed(t *testing.T) {
	toContainerd := route{criDockerd, config.Containerd}
	for want, c := range map[string]struct {
		route
		prepare func(*fakeNode)
	}{
		"containerd pulls images with https_proxy. Give dockerd":   {route{plugin, config.Docker}, func(*fakeNode) {}},
		"containerd pulls images with https_proxy. Give criserver": {inPlace, func(n *fakeNode) { n.noSystemd = true }},
		"such as one in daemon.json":                               {toContainerd, func(n *fakeNode) { n.environments, n.docker.Proxy = nil, true }},
		"The environment of dockerd cannot be read": {toContainerd, func(n *fakeNode) {
			n.stop("docker.service")
			n.docker = nil
		}},
	} {
		on(t, []route{c.route}, func(t *testing.T, n *fakeNode) {
			n.giveProxy("https_proxy=http://u:hunter2@proxy.example")
			c.prepare(n)
			plan := n.show()
			assert.Contains(t, plan, want)
			assert.NotContains(t, plan, proxyFile)
			assert.NotContains(t, plan, "hunter2")
		})
	}
}

func TestNothingIsSaidOfAProxyThatDoesNotMatter(t *testing.T) {
	on(t, routes, func(t *testing.T, n *fakeNode) {
		n.giveProxy("NO_PROXY=localhost", "HTTP_PROXY=")
		if n.route == adopting {
			n.giveProxy("HTTP_PROXY=http://proxy.example")
		}
		assert.NotContains(t, strings.ToLower(n.show()), "proxy")
	})
}
