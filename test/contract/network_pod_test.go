package contract

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/net/dns/dnsmessage"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

const netGateway = "10.88.0.1"

var netPIDModes = []runtimeapi.NamespaceMode{runtimeapi.NamespaceMode_CONTAINER, runtimeapi.NamespaceMode_POD}

// netServeDNS knows one name, on the pods' gateway.
func netServeDNS(t *testing.T, name string, address [4]byte) {
	conn, err := new(net.ListenConfig).ListenPacket(t.Context(), "udp", netGateway+":53")
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, conn.Close()) })
	go func() {
		for packet := make([]byte, 1500); ; {
			n, from, err := conn.ReadFrom(packet)
			if err != nil {
				return
			}
			var message dnsmessage.Message
			if message.Unpack(packet[:n]) != nil || len(message.Questions) != 1 {
				continue
			}
			message.Response, message.RecursionAvailable = true, true
			if question := message.Questions[0]; question.Name.String() != name {
				message.RCode = dnsmessage.RCodeNameError
			} else if question.Type == dnsmessage.TypeA {
				message.Answers = []dnsmessage.Resource{{
					Header: dnsmessage.ResourceHeader{Name: question.Name, Class: question.Class},
					Body:   &dnsmessage.AResource{A: address},
				}}
			}
			if reply, err := message.Pack(); err == nil {
				_, _ = conn.WriteTo(reply, from)
			}
		}
	}()
}

func TestNetworkDNSAndHosts(t *testing.T) {
	t.Parallel()
	for _, mode := range netPIDModes {
		t.Run(mode.String(), func(t *testing.T) {
			pod := testbed.Use(t).RunPod(testbed.PodPID(mode), func(config *runtimeapi.PodSandboxConfig) {
				config.DnsConfig = &runtimeapi.DNSConfig{Servers: []string{netGateway}, Searches: []string{"svc.cluster.test"}, Options: []string{"ndots:5"}}
			})
			netServeDNS(t, "db.svc.cluster.test.", [4]byte{10, 96, 0, 7})
			container := pod.Start()
			assert.Equal(t, "search svc.cluster.test\nnameserver 10.88.0.1\noptions ndots:5\n", container.Sh("cat /etc/resolv.conf"))
			assert.Contains(t, container.Sh("nslookup -type=a db"), "10.96.0.7")

			hosts := container.Sh("cat /etc/hosts")
			assert.True(t, strings.HasPrefix(hosts, "# Hosts file managed by criserver (pod network).\n"), hosts)
			assert.Contains(t, hosts, pod.IP()+"\t"+pod.Config.GetHostname()+"\n")
			assert.Contains(t, container.Sh("ip address show eth0"), " "+pod.IP()+"/16 ")
		})
	}
}

func TestNetworkHostPodHasTheNodesFiles(t *testing.T) {
	t.Parallel()
	pod := testbed.Use(t).RunPod(testbed.HostNetwork, func(config *runtimeapi.PodSandboxConfig) { config.DnsConfig = nil })
	container := pod.Start()
	hosts, err := os.ReadFile("/etc/hosts")
	require.NoError(t, err)
	assert.Equal(t, "# Hosts file managed by criserver (host network).\n"+string(hosts), container.Sh("cat /etc/hosts"))
	resolver, _ := os.ReadFile("/etc/resolv.conf")
	assert.Equal(t, string(resolver), container.Sh("cat /etc/resolv.conf"))
}

func netGet(address string) error {
	client := http.Client{Timeout: testbed.Patience, Transport: &http.Transport{DisableKeepAlives: true}}
	response, err := client.Get("http://" + address)
	if err != nil {
		return err
	}
	body, err := io.ReadAll(response.Body)
	if string(body) != "hello\n" {
		err = fmt.Errorf("%s answered %q", address, body)
	}
	return errors.Join(err, response.Body.Close())
}

func TestNetworkHostPorts(t *testing.T) {
	t.Parallel()
	n := testbed.Use(t)
	pod := n.RunPod(func(config *runtimeapi.PodSandboxConfig) {
		config.PortMappings = []*runtimeapi.PortMapping{
			{ContainerPort: 80, HostPort: 18080},
			{ContainerPort: 80, HostPort: 18081, HostIp: netGateway},
			{ContainerPort: 80, HostPort: 18082, Protocol: runtimeapi.Protocol_UDP},
			{ContainerPort: 81},
		}
	})
	pod.Start(testbed.Image(testbed.NginxImage), testbed.Command())
	testbed.Eventually(t, "nginx", func() error { return netGet(pod.IP()) })
	require.NoError(t, netGet("127.0.0.1:18080"))
	require.NoError(t, netGet(netGateway+":18081"))
	require.Error(t, netGet("127.0.0.1:18081"), "bound to another host IP")
	require.Error(t, netGet("127.0.0.1:18082"), "UDP only")
	rules := func() string { return n.MustRun("iptables", "--wait", "--table", "nat", "--list-rules") }
	assert.Regexp(t, `-p udp .*--dport 18082 -j DNAT`, rules())

	pod.Stop()
	assert.NotContains(t, rules(), pod.ID)
	assert.NotContains(t, rules(), "--dport 1808")
}

func TestNetworkOddSettingsRunWithAWarning(t *testing.T) {
	testbed.SameOnEveryStack(t)
	t.Parallel()
	n := testbed.Use(t)
	container := n.RunPod(func(config *runtimeapi.PodSandboxConfig) {
		config.DnsConfig = &runtimeapi.DNSConfig{Servers: []string{"10.0.0.2#office", "10.0.0.2,"}, Searches: []string{"a.test;b"}, Options: []string{"ndots:2\n", "a\tb"}}
		config.Linux.Sysctls = map[string]string{"net.ipv4.ip_default_ttl": ""}
	}).Start()
	assert.Equal(t, "search a.test;b\nnameserver 10.0.0.2#office\nnameserver 10.0.0.2,\noptions ndots:2 a\tb\n", container.Sh("cat /etc/resolv.conf"))
	assert.Equal(t, "64\n", container.Sh("cat /proc/sys/net/ipv4/ip_default_ttl"))
	for _, odd := range []string{"10.0.0.2#office", "10.0.0.2,", "ip_default_ttl"} {
		assert.Regexp(t, "warn.*"+odd, n.Server.Log())
	}
}
