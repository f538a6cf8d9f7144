package contract

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

func TestNetworkTeardown(t *testing.T) {
	testbed.SameOnEveryStack(t)
	netWithOwnServers(t, map[string]func(*testing.T){
		"uninstalled plugin holds no pod": netUninstalledPluginHoldsNoPod,
		"DEL that may work is retried":    netDELThatMayWorkIsRetried,
		"mistaken subnet holds no pod":    netMistakenSubnetHoldsNoPod,
	})
}

const (
	netFile = "conf/10-test.conflist"
	netMesh = `{"type": "mesh"}`
	// netMeshPlugin is a chained plugin that changes nothing, and fails while its kubeconfig is missing.
	netMeshPlugin = `#!/bin/sh
cat > /dev/null
[ -e "$(dirname "$0")/../kubeconfig" ] || { echo '{"code": 999, "msg": "no kubeconfig"}'; exit 1; }
[ "$CNI_COMMAND" != ADD ] || echo '{"ips": [{"address": "192.0.2.7/24"}]}'
`
)

func (n netNode) remove(names ...string) {
	for _, name := range names {
		require.NoError(n.t, os.Remove(filepath.Join(n.dir, name)))
	}
}

func (n netNode) installMesh() {
	n.write("second/mesh", netMeshPlugin)
	n.write("kubeconfig", "")
}

func (n netNode) tryStop(id string) error {
	_, err := n.Runtime.StopPodSandbox(n.t.Context(), &runtimeapi.StopPodSandboxRequest{PodSandboxId: id})
	return err
}

func netCacheEntries(pod *testbed.Pod) []string {
	entries, _ := filepath.Glob("/var/lib/cni-*/results/*-" + pod.ID + "-*")
	return entries
}

func (n netNode) assertDetached(pod *testbed.Pod, when string) {
	n.t.Helper()
	require.NoError(n.t, n.tryStop(pod.ID), when)
	assert.Empty(n.t, n.leases(), when)
	assert.Empty(n.t, netCacheEntries(pod), when)
	pod.Remove()
}

func netUninstalledPluginHoldsNoPod(t *testing.T) {
	node := netStart(t, "")
	ptp := node.useRealPlugins("10.94.0.0/24")
	plain := netList("1.0.0", ptp)
	// An alias stands for a vendor's build of a plugin.
	alias := func(name string) string { return strings.Replace(ptp, `"`+name+`"`, `"vendor-`+name+`"`, 1) }
	for _, name := range []string{"ptp", "host-local"} {
		require.NoError(t, os.Symlink(testbed.CNIBinDir+"/"+name, node.dir+"/first/vendor-"+name))
	}
	other := strings.NewReplacer(`"test"`, `"other"`, "10.94.", "10.95.").Replace(plain)

	for name, c := range map[string]struct {
		// first replaces ptp in the saved chain. present is the file afterwards, if any, and removed what else goes.
		first, present, removed string
	}{
		"entry and binary":             {present: plain, removed: "second/mesh"},
		"entry and kubeconfig":         {present: plain, removed: "kubeconfig"},
		"with the whole file":          {removed: "second/mesh"},
		"with the file broken":         {present: "{", removed: "second/mesh"},
		"with another network":         {present: other, removed: "second/mesh"},
		"first plugin":                 {first: alias("ptp"), present: other, removed: "first/vendor-ptp"},
		"IPAM plugin, another network": {first: alias("host-local"), present: other, removed: "first/vendor-host-local"},
	} {
		node.installMesh()
		if c.first == "" {
			c.first = ptp
		}
		node.write(netFile, netList("1.0.0", c.first, netMesh))
		var pod *testbed.Pod
		testbed.Eventually(t, "the network to be ready again", func() (err error) {
			if pod, err = node.TryRunPod(node.PodConfig(), ""); status.Code(err) != codes.FailedPrecondition {
				require.NoError(t, err, name)
			}
			return err
		})
		require.Len(t, node.leases(), 1, name)
		require.Len(t, netCacheEntries(pod), 1, name)

		node.remove(netFile, c.removed)
		if c.present != "" {
			node.write(netFile, c.present)
		}
		node.assertDetached(pod, name)
	}
}

func netDELThatMayWorkIsRetried(t *testing.T) {
	node := netStart(t, "")
	ptp := node.useRealPlugins("10.96.0.0/24")
	node.installMesh()
	node.write(netFile, netList("1.0.0", ptp, netMesh))
	node.waitNetwork("")
	pod := node.RunPod()

	node.remove("kubeconfig")
	require.ErrorContains(t, node.tryStop(pod.ID), "no kubeconfig")
	node.remove(netFile)
	require.ErrorContains(t, node.tryStop(pod.ID), "no kubeconfig", "an agent that restarts may take its file away")
	node.write(netFile, netList("1.0.0", ptp, netMesh))
	require.NoError(t, os.Chmod(node.dir+"/second/mesh", 0o644))
	require.ErrorContains(t, node.tryStop(pod.ID), "is not executable")
	node.remove("second/mesh")
	require.ErrorContains(t, node.tryStop(pod.ID), "take it out of the CNI configuration")
	assert.Len(t, node.leases(), 1)

	node.installMesh()
	node.assertDetached(pod, "after the plugin came back")
}

func netMistakenSubnetHoldsNoPod(t *testing.T) {
	node := netStart(t, "")
	ptp := node.useRealPlugins("10.97.0.0/24")
	node.write(netFile, netList("1.0.0", strings.Replace(ptp, "/24", "/61", 1)))
	node.waitNetwork("")
	config := node.PodConfig()
	_, err := node.TryRunPod(config, "")
	require.ErrorContains(t, err, "10.97.0.0/61")
	pods, err := node.Runtime.ListPodSandbox(t.Context(), &runtimeapi.ListPodSandboxRequest{})
	require.NoError(t, err)
	assert.Empty(t, pods.GetItems(), "the plugin made nothing")

	t.Log("a DEL that fails for another reason keeps the pod, until the file is corrected")
	node.write(netFile, netList("1.0.0", strings.Replace(ptp, "/24", "/61", 1), netFake))
	node.remove("first/ptp")
	node.write("first/ptp", fmt.Sprintf("#!/bin/sh\n[ $CNI_COMMAND = ADD ] && exit 1\nexec %s/ptp", testbed.CNIBinDir))
	_, err = node.TryRunPod(config, "")
	require.Error(t, err)
	pods, err = node.Runtime.ListPodSandbox(t.Context(), &runtimeapi.ListPodSandboxRequest{})
	require.NoError(t, err)
	require.Len(t, pods.GetItems(), 1)
	node.Restart()

	node.write("first/ptp", fmt.Sprintf("#!/bin/sh\nexec %s/ptp", testbed.CNIBinDir))
	node.write(netFile, netList("1.0.0", ptp))
	require.NoError(t, node.tryStop(pods.GetItems()[0].GetId()))
	testbed.Eventually(t, "the same pod to start", func() error {
		_, err := node.TryRunPod(config, "")
		return err
	})
	assert.Len(t, node.leases(), 1)
}
