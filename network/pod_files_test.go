package network

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/errclass"
)

func TestHostsFile(t *testing.T) {
	file, err := HostsFile("web", []string{"10.0.0.2", "fd00::2"}, false)
	require.NoError(t, err)
	assert.Equal(t, "# Hosts file managed by criserver (pod network).\n"+localHosts+"10.0.0.2\tweb\nfd00::2\tweb\n", string(file))

	node, err := os.ReadFile("/etc/hosts")
	require.NoError(t, err)
	file, err = HostsFile("web", nil, true)
	require.NoError(t, err)
	assert.Equal(t, "# Hosts file managed by criserver (host network).\n"+string(node), string(file))

	file, err = HostsFile("web#1", []string{"10.0.0.2"}, false)
	require.NoError(t, err)
	assert.NotContains(t, string(file), "web")

	_, err = HostsFile("web\n10.0.0.9 bank", nil, false)
	require.ErrorIs(t, err, errclass.Invalid)
}

func TestResolvConf(t *testing.T) {
	file, err := ResolvConf(&runtimeapi.DNSConfig{Servers: []string{"10.96.0.10", "fe80::1%eth0"}, Searches: []string{"a.svc", "."}, Options: []string{"ndots:5", "edns0"}})
	require.NoError(t, err)
	assert.Equal(t, "search a.svc .\nnameserver 10.96.0.10\nnameserver fe80::1%eth0\noptions ndots:5 edns0\n", string(file))

	node, _ := os.ReadFile("/etc/resolv.conf")
	file, err = ResolvConf(nil)
	require.NoError(t, err)
	assert.Equal(t, string(node), string(file))

	file, err = ResolvConf(&runtimeapi.DNSConfig{Servers: []string{"10.0.0.2#office", "10.0.0.2,", "dns.example"}, Searches: []string{"a\x1a"}, Options: []string{"ndots:2\n", "a\tb"}})
	require.NoError(t, err)
	assert.Equal(t, "search a\x1a\nnameserver 10.0.0.2#office\nnameserver 10.0.0.2,\nnameserver dns.example\noptions ndots:2 a\tb\n", string(file))

	const second = "\nnameserver 10.0.0.9"
	for field, config := range map[string]*runtimeapi.DNSConfig{
		"servers[1]":    {Servers: []string{"10.0.0.1", "fe80::1%a" + second}},
		"searches[0]":   {Searches: []string{"a" + second}},
		"options[0] \"": {Options: []string{"a" + strings.ReplaceAll(second, "\n", "\r")}},
	} {
		_, err := ResolvConf(config)
		require.ErrorIs(t, err, errclass.Invalid)
		require.ErrorContains(t, err, "dns_config."+field)
	}
}
