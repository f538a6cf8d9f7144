package contract

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

// netPlugin records each call, and waits while a file COMMAND.hold exists. It fails while
// COMMAND.fail does, and answers ADD with the addresses in the file ips.
const netPlugin = `#!/bin/sh
cd "$(dirname "$0")/.."
call=$CNI_COMMAND${CNI_CONTAINERID:+.$CNI_CONTAINERID}
config=$(cat)
echo $$ > "$call.pid"
printf %s "$CNI_ARGS" > "$call.args"
printf %s "$CNI_NETNS" > "$call.netns"
printf %s "$config" > "$call.$$" && mv "$call.$$" "$call.json"
while [ -e "$call.hold" ] || [ -e "$CNI_COMMAND.hold" ]; do sleep 0.05; done
if [ -e "$call.fail" ]; then echo '{"code": 50, "msg": "the fake plugin says no"}'; exit 1; fi
[ "$CNI_COMMAND" != ADD ] || echo "{\"interfaces\": [{\"name\": \"eth0\", \"sandbox\": \"x\"}], \"ips\": [$(cat ips)]}"
`

const (
	netIPv4 = `{"version": "4", "interface": 0, "address": "192.0.2.7/24"}`
	netIPv6 = `{"version": "6", "interface": 0, "address": "2001:db8::7/64"}`
)

// netWithOwnServers runs, side by side, tests that start servers of their own. On one Docker, each server
// would otherwise take the others' pods for a reason not to be ready.
func netWithOwnServers(t *testing.T, tests map[string]func(*testing.T)) {
	testbed.Use(t).Server.Reconfigure("--allow-other-cri-pods")
	for name, test := range tests {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t)
		})
	}
}

func netOwnServer(n *testbed.Node, flags ...string) *testbed.Server {
	return n.NewServer(append(flags, "--allow-other-cri-pods")...)
}

// netNode is a server of the test's own, whose plugins are in the directories first and second.
type netNode struct {
	*testbed.Server
	t   *testing.T
	dir string
}

func netStart(t *testing.T, config string) netNode {
	node := netNode{t: t, dir: t.TempDir()}
	node.write("second/fake", netPlugin)
	node.write("ips", netIPv4)
	if config != "" {
		node.write("conf/10-test.conflist", config)
	}
	node.Server = netOwnServer(testbed.Use(t), "--cni-conf-dir="+node.dir+"/conf", fmt.Sprintf("--cni-bin-dir=%s/absent,%[1]s/first,%[1]s/second", node.dir))
	if config != "" {
		node.waitNetwork("")
	}
	return node
}

func netList(version string, plugins ...string) string {
	return fmt.Sprintf("{\n\"cniVersion\": %q,\n\"name\": \"test\",\n\"plugins\": [%s]}\n", version, strings.Join(plugins, ","))
}

const netFake = `{"type": "fake", "capabilities": {"portMappings": true, "bandwidth": true, "ipRanges": true, "dns": true, "io.kubernetes.cri.pod-annotations": true}}`

// useRealPlugins makes ptp and host-local available, in different directories and with no loopback plugin.
func (n netNode) useRealPlugins(subnet string) (config string) {
	require.NoError(n.t, os.MkdirAll(n.dir+"/first", 0o755))
	require.NoError(n.t, os.Symlink(testbed.CNIBinDir+"/ptp", n.dir+"/first/ptp"))
	require.NoError(n.t, os.Symlink(testbed.CNIBinDir+"/host-local", n.dir+"/second/host-local"))
	n.write("second/ptp", "#!/bin/sh\necho the first match must win >&2; exit 1")
	return fmt.Sprintf(`{"type": "ptp", "ipam": {"type": "host-local", "subnet": %q, "dataDir": "%s/leases"}}`, subnet, n.dir)
}

func (n netNode) leases() []string {
	leases, _ := filepath.Glob(n.dir + "/leases/test/10.*")
	return leases
}

func (n netNode) write(name, text string) {
	path := filepath.Join(n.dir, name)
	require.NoError(n.t, os.MkdirAll(filepath.Dir(path), 0o755))
	require.NoError(n.t, os.WriteFile(path+".new", []byte(text), 0o755))
	require.NoError(n.t, os.Rename(path+".new", path))
}

// flag makes a file exist until it is cleared or the test ends.
func (n netNode) flag(name string) (unset func()) {
	n.write(name, "")
	unset = func() { _ = os.Remove(filepath.Join(n.dir, name)) }
	n.t.Cleanup(unset)
	return unset
}

// await returns a file that the plugin has written, or is about to.
func (n netNode) await(pattern string) (name, text string) {
	n.t.Helper()
	testbed.Eventually(n.t, "a plugin call", func() error {
		found, _ := filepath.Glob(filepath.Join(n.dir, pattern))
		if len(found) == 0 {
			return fmt.Errorf("no %s", pattern)
		}
		content, err := os.ReadFile(found[0])
		name, text = filepath.Base(found[0]), string(content)
		return err
	})
	return name, text
}

func (n netNode) read(pattern string) string {
	n.t.Helper()
	_, text := n.await(pattern)
	return text
}

// waitNetwork waits for NetworkReady, or for a message that holds fault.
func (n netNode) waitNetwork(fault string) {
	n.t.Helper()
	testbed.Eventually(n.t, fmt.Sprintf("NetworkReady with the fault %q", fault), func() error {
		response, err := n.Runtime.Status(n.t.Context(), &runtimeapi.StatusRequest{})
		if slices.ContainsFunc(response.GetStatus().GetConditions(), func(c *runtimeapi.RuntimeCondition) bool {
			return c.GetType() == runtimeapi.NetworkReady && c.GetStatus() == (fault == "") && strings.Contains(c.GetMessage(), fault)
		}) {
			return nil
		}
		return fmt.Errorf("%v (%w)", response.GetStatus(), err)
	})
}

func netIPs(pod *testbed.Pod) []string {
	network := pod.Status().GetNetwork()
	ips := []string{network.GetIp()}
	for _, more := range network.GetAdditionalIps() {
		ips = append(ips, more.GetIp())
	}
	return ips
}
