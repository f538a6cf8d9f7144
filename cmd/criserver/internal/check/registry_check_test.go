package check

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/internal/config"
)

func TestRegistryFaults(t *testing.T) {
	const logins, hosts = "etc/logins.json", "etc/containerd/certs.d/docker.io/hosts.toml"
	sound := func() *machine {
		m := soundMachine()
		m.config.Backend, m.config.GlobalCredentialsFile, m.config.DiscardUnpackedLayers = config.Containerd, "/"+logins, true
		m.write(logins, `{"auths": {"registry.example": {"username": "me"}}}`)
		m.write(hosts, `[host."https://mirror.example"]`)
		return m
	}
	require.Empty(t, problems(sound().check(t)))

	for message, c := range map[string]struct {
		level Level
		fault func(*machine)
	}{
		"logins.json:2 does not parse":          {Error, func(m *machine) { m.write(logins, "{\n,") }},
		"logins.json has no login":              {Warning, func(m *machine) { m.write(logins, `{"registry.example": {}}`) }},
		"image-credentials-file cannot be read": {Warning, func(m *machine) { m.config.CredentialsFile = "/absent" }},
		"hosts.toml:2 does not parse":           {Error, func(m *machine) { m.write(hosts, "\n[host") }},
		"unable to read CA cert":                {Error, func(m *machine) { m.write(hosts, `ca = "absent.pem"`) }},
		"/absent does not exist":                {Warning, func(m *machine) { m.config.ContainerdHostsDirs = []string{"/absent"} }},
		"handler copying unpacks them again": {Warning, func(m *machine) {
			m.config.RuntimeHandlers = map[string]config.Handler{"copying": {Snapshotter: "native"}}
		}},
	} {
		m := sound()
		c.fault(m)
		found := problems(m.check(t))
		require.Len(t, found, 1, message)
		assert.Equal(t, c.level, found[0].Level, message)
		assert.Contains(t, found[0].Message, message)
	}
}
