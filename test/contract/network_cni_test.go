package contract

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

func TestNetworkPlugins(t *testing.T) {
	testbed.SameOnEveryStack(t)
	netWithOwnServers(t, map[string]func(*testing.T){
		"ready tells the truth":                         netReadyTellsTheTruth,
		"spec versions and split directories":           netSpecVersionsAndSplitDirectories,
		"reports every address":                         netReportsEveryAddress,
		"DEL repeats the ADD":                           netDELRepeatsTheADD,
		"hung plugin delays no other pod":               netHungPluginDelaysNoOtherPod,
		"ADD waits for a slow installer":                netADDWaitsForASlowInstaller,
		"cancelled start loses no address":              netCancelledStartLosesNoAddress,
		"failed ADD loses no address":                   netFailedADDLosesNoAddress,
		"lost namespace gets DEL and GC lists the rest": netLostNamespaceGetsDELAndGCListsTheRest,
	})
}

func netReadyTellsTheTruth(t *testing.T) {
	node := netStart(t, "")
	node.waitNetwork(node.dir + "/conf")
	_, err := node.TryRunPod(node.PodConfig(), "")
	require.ErrorContains(t, err, "no CNI configuration")
	node.RunPod(testbed.HostNetwork)

	node.write("conf/10-test.conflist", `{"name": "test",`)
	node.waitNetwork(node.dir + "/conf/10-test.conflist")
	node.write("conf/10-test.conflist", netList("1.0.0", `{"type": "vendor"}`))
	node.waitNetwork(fmt.Sprintf(`"vendor" was not found in %s/absent, %[1]s/first, %[1]s/second`, node.dir))

	heal := node.flag("STATUS.fail")
	node.write("conf/10-test.conflist", "\uFEFF"+strings.ReplaceAll(netList("1.1.0", netFake), "\n", "\r\n"))
	node.waitNetwork("the fake plugin says no")
	heal()
	node.waitNetwork("")
	assert.Equal(t, "192.0.2.7", node.RunPod().IP())
}

func netSpecVersionsAndSplitDirectories(t *testing.T) {
	node := netStart(t, "")
	ptp := node.useRealPlugins("10.91.0.0/24")
	// The distribution's plugins may be older than 1.1.
	for version, plugin := range map[string]string{"0.3.1": ptp, "0.4.0": ptp, "1.0.0": ptp, "1.1.0": netFake} {
		node.write("conf/10-test.conflist", netList(version, plugin))
		testbed.Eventually(t, "a pod with "+version, func() error {
			// With 1.1, the network is not ready until STATUS has answered.
			node.waitNetwork("")
			pod, err := node.TryRunPod(node.PodConfig(), "")
			if status.Code(err) == codes.FailedPrecondition {
				return err
			}
			require.NoError(t, err, version)
			assert.Equal(t, plugin == ptp, strings.HasPrefix(pod.IP(), "10.91.0."), version)
			assert.Contains(t, pod.RunToExit(testbed.Command("ip", "link", "show", "lo")).Stdout, "LOOPBACK,UP", version)
			pod.Stop()
			return nil
		})
		assert.Empty(t, node.leases(), version)
	}
}

func netReportsEveryAddress(t *testing.T) {
	node := netStart(t, netList("1.0.0", netFake))
	node.write("ips", netIPv4+","+netIPv6)
	dual := node.RunPod()
	node.write("ips", netIPv6)
	single := node.RunPod()
	for range 2 {
		assert.Equal(t, []string{"192.0.2.7", "2001:db8::7"}, netIPs(dual))
		assert.Equal(t, []string{"2001:db8::7"}, netIPs(single))
		node.Restart()
	}
}

func netDELRepeatsTheADD(t *testing.T) {
	node := netStart(t, netList("1.0.0", netFake))
	_, err := node.Runtime.UpdateRuntimeConfig(t.Context(), &runtimeapi.UpdateRuntimeConfigRequest{
		RuntimeConfig: &runtimeapi.RuntimeConfig{NetworkConfig: &runtimeapi.NetworkConfig{PodCidr: "192.0.2.0/24,2001:db8::/64"}},
	})
	require.NoError(t, err)
	pod := node.RunPod(func(config *runtimeapi.PodSandboxConfig) {
		config.Metadata.Name = "web;IP=192.0.2.9"
		config.Annotations = map[string]string{"kubernetes.io/egress-bandwidth": "1M", "note": "a;b=c"}
		config.PortMappings = []*runtimeapi.PortMapping{{ContainerPort: 53, HostPort: 5353, Protocol: runtimeapi.Protocol_SCTP, HostIp: "127.0.0.1"}}
	})
	node.write("conf/10-test.conflist", `{"cniVersion": "1.0.0", "name": "another", "type": "fake"}`)
	node.Restart()

	heal := node.flag("DEL." + pod.ID + ".fail")
	_, err = node.Runtime.StopPodSandbox(t.Context(), &runtimeapi.StopPodSandboxRequest{PodSandboxId: pod.ID})
	require.ErrorContains(t, err, "the fake plugin says no")
	_, err = node.Runtime.RemovePodSandbox(t.Context(), &runtimeapi.RemovePodSandboxRequest{PodSandboxId: pod.ID})
	require.Error(t, err)
	assert.Equal(t, pod.ID, pod.Status().GetId(), "a pod stays until its DEL succeeds")
	heal()
	pod.Stop()

	for _, call := range []string{"ADD." + pod.ID, "DEL." + pod.ID} {
		assert.Equal(t, "IgnoreUnknown=1;K8S_POD_NAMESPACE=default;K8S_POD_NAME=web%3BIP%3D192.0.2.9;K8S_POD_INFRA_CONTAINER_ID="+pod.ID+
			";K8S_POD_UID="+pod.Config.GetMetadata().GetUid(), node.read(call+".args"))
		var sent struct {
			Name          string
			RuntimeConfig json.RawMessage
		}
		require.NoError(t, json.Unmarshal([]byte(node.read(call+".json")), &sent))
		assert.Equal(t, "test", sent.Name)
		assert.JSONEq(t, `{
			"portMappings": [{"hostPort": 5353, "containerPort": 53, "protocol": "sctp", "hostIP": "127.0.0.1"}],
			"bandwidth": {"egressRate": 1000000, "egressBurst": 4294967295},
			"ipRanges": [[{"subnet": "192.0.2.0/24"}], [{"subnet": "2001:db8::/64"}]],
			"dns": {"servers": ["127.0.0.1"]},
			"io.kubernetes.cri.pod-annotations": {"kubernetes.io/egress-bandwidth": "1M", "note": "a;b=c"}}`, string(sent.RuntimeConfig))
	}
	assert.Equal(t, node.read("ADD."+pod.ID+".netns"), node.read("DEL."+pod.ID+".netns"), "the namespace is kept for the retry")
}

func netHungPluginDelaysNoOtherPod(t *testing.T) {
	node := netStart(t, netList("1.1.0", netFake))
	stuck := node.RunPod()
	release := node.flag("DEL." + stuck.ID + ".hold")
	stopped := make(chan error, 1)
	go func() {
		_, err := node.Runtime.StopPodSandbox(t.Context(), &runtimeapi.StopPodSandboxRequest{PodSandboxId: stuck.ID})
		stopped <- err
	}()
	node.await("DEL." + stuck.ID + ".json")

	assert.Equal(t, stuck.ID, stuck.Status().GetId())
	other := node.RunPod()
	other.Stop()
	other.Remove()
	require.Empty(t, stopped, "the DEL is still held")

	t.Log("the plugin dies with the server, so that it cannot race the next one's DEL")
	plugin := "/proc/" + strings.TrimSpace(node.read("DEL."+stuck.ID+".pid")) + "/exe"
	node.Kill()
	require.Error(t, <-stopped)
	testbed.Eventually(t, "the plugin to die", func() error {
		if _, err := os.Stat(plugin); err == nil {
			return fmt.Errorf("%s exists", plugin)
		}
		return nil
	})
	release()
	node.Start()
	stuck.Stop()
}

func netADDWaitsForASlowInstaller(t *testing.T) {
	node := netStart(t, netList("1.0.0", netFake))
	// The kernel does not run a file that is open for writing.
	installing, err := os.OpenFile(node.dir+"/second/fake", os.O_WRONLY, 0)
	require.NoError(t, err)
	time.AfterFunc(7*time.Second, func() { _ = installing.Close() })
	assert.Equal(t, "192.0.2.7", node.RunPod().IP())
}

// assertNoPod waits until nothing is left of the pod whose ADD the plugin recorded.
func (n netNode) assertNoPod(id string) {
	n.t.Helper()
	n.await("DEL." + id + ".json")
	namespace := n.read("ADD." + id + ".netns")
	testbed.Eventually(n.t, "the pod to be undone", func() error {
		pods, err := n.Runtime.ListPodSandbox(n.t.Context(), &runtimeapi.ListPodSandboxRequest{})
		if _, pinned := os.Stat(namespace); err != nil || pinned == nil || len(pods.GetItems())+len(n.leases()) > 0 {
			return fmt.Errorf("pods %v (%w), leases %v, namespace pinned: %t", pods, err, n.leases(), pinned == nil)
		}
		if testbed.IsDocker() && testbed.Use(n.t).Docker("ps", "--all", "--quiet", "--filter", "id="+id) != "" {
			return fmt.Errorf("the pause container %s is left", id)
		}
		return nil
	})
}

func netCancelledStartLosesNoAddress(t *testing.T) {
	node := netStart(t, "")
	node.write("conf/10-test.conflist", netList("1.0.0", node.useRealPlugins("10.92.0.0/24"), netFake))
	node.waitNetwork("")
	release := node.flag("ADD.hold")
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	result, config := make(chan error, 1), node.PodConfig()
	go func() {
		_, err := node.Runtime.RunPodSandbox(ctx, &runtimeapi.RunPodSandboxRequest{Config: config})
		result <- err
	}()
	call, _ := node.await("ADD.*.json")
	require.Len(t, node.leases(), 1)
	cancel()
	require.Equal(t, codes.Canceled, status.Code(<-result))
	release()
	node.assertNoPod(strings.Split(call, ".")[1])
}

func netFailedADDLosesNoAddress(t *testing.T) {
	node := netStart(t, "")
	node.write("conf/10-test.conflist", netList("1.0.0", node.useRealPlugins("10.93.0.0/24"), netFake))
	node.write("ips", "")
	node.waitNetwork("")
	_, err := node.TryRunPod(node.PodConfig(), "")
	require.ErrorContains(t, err, "no IP address")
	call, _ := node.await("ADD.*.json")
	node.assertNoPod(strings.Split(call, ".")[1])
}

func netLostNamespaceGetsDELAndGCListsTheRest(t *testing.T) {
	n := testbed.Use(t)
	node := netStart(t, netList("1.1.0", netFake))
	live, lost, removed := node.RunPod(), node.RunPod(), node.RunPod()
	node.RunPod(testbed.HostNetwork)
	removed.Stop()
	removed.Remove()

	node.Kill()
	n.MustRun("umount", node.read("ADD."+lost.ID+".netns"))
	if testbed.IsDocker() {
		n.Docker("kill", lost.ID)
	}
	_ = os.Remove(node.dir + "/GC.json")
	node.Start()

	var sent struct {
		Valid []struct{ ContainerID, IfName string } `json:"cni.dev/valid-attachments"`
	}
	require.NoError(t, json.Unmarshal([]byte(node.read("GC.json")), &sent))
	var valid []string
	for _, attachment := range sent.Valid {
		// The lost pod counts until its DEL, which may come first.
		if attachment.ContainerID != lost.ID {
			valid = append(valid, attachment.ContainerID+"/"+attachment.IfName)
		}
	}
	assert.Equal(t, []string{live.ID + "/eth0"}, valid)

	testbed.Eventually(t, "the lost pod to show as not ready", func() error {
		if state := lost.Status().GetState(); state != runtimeapi.PodSandboxState_SANDBOX_NOTREADY {
			return fmt.Errorf("it is %s", state)
		}
		return nil
	})
	lost.Stop()
	assert.FileExists(t, node.dir+"/DEL."+lost.ID+".json")
	assert.NoFileExists(t, node.dir+"/DEL."+live.ID+".json")
}
