package cridockerd

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/docker/docker/api/types/container"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/proto/statev1"
)

// What depends on Docker is tested in test/contract/adoption_test.go.

var podID = strings.Repeat("ab", 32)

func TestNames(t *testing.T) {
	for _, text := range []string{"/k8s_app_web-0_shop_1234-uid_7", "/k8s_app_web-0_shop_1234-uid_7_0badcafe"} {
		got, err := parseName(text)
		require.NoError(t, err)
		assert.Equal(t, "app 7 web-0 shop 1234-uid", fmt.Sprint(got.container, " ", got.attempt, " ", got.pod.GetName(), " ", got.pod.GetNamespace(), " ", got.pod.GetUid()))
	}
	for _, text := range []string{"/k8s_app", "/k8s_app_web_shop_uid_x", "/k8s_app_web_shop_uid_-1", "/k8s_a_b_c_d_1_2_3"} {
		_, err := parseName(text)
		assert.ErrorContains(t, err, text[1:]+" is not of the form")
	}
}

func TestPodsThatANewContainerCouldNotJoinAreRefused(t *testing.T) {
	facts := &backend.Facts{Handlers: []backend.Handler{{Name: "runc"}, {Name: "kata", Sandboxed: true}}}
	plain, remapped := reader{facts: facts}, reader{facts: facts, remapped: true}
	assert.NoError(t, plain.admit(&container.HostConfig{NetworkMode: "none", Runtime: "runc"}))
	assert.NoError(t, remapped.admit(&container.HostConfig{NetworkMode: "host", Runtime: "runc", UsernsMode: "host"}))
	assert.ErrorContains(t, remapped.admit(&container.HostConfig{NetworkMode: "none", Runtime: "runc"}), "userns-remap")
	assert.ErrorContains(t, plain.admit(&container.HostConfig{NetworkMode: "bridge", Runtime: "runc"}), `Docker's network "bridge"`)
	assert.ErrorContains(t, plain.admit(&container.HostConfig{NetworkMode: "none", Runtime: "kata"}), "is a sandbox")
	assert.ErrorContains(t, plain.admit(&container.HostConfig{NetworkMode: "none", Runtime: "gone"}), "no longer in daemon.json")
}

func cacheAdd(t *testing.T, n *Node, network, capabilities string, addresses ...string) (path string) {
	return cacheConfig(t, n, network, `"plugins": [{"type": "bridge"}]`, capabilities, addresses...)
}

// cacheConfig writes a file as libcni does.
func cacheConfig(t *testing.T, n *Node, network, plugins, capabilities string, addresses ...string) (path string) {
	config, err := json.Marshal(fmt.Appendf(nil, `{"cniVersion": "1.0.0", "name": %q, %s}`, network, plugins))
	require.NoError(t, err)
	var ips []string
	for _, address := range addresses {
		ips = append(ips, fmt.Sprintf(`{"address": %q}`, address))
	}
	path = filepath.Join(n.options.CNICacheDir, "results", network+"-"+podID+"-eth0")
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
	require.NoError(t, os.WriteFile(path, fmt.Appendf(nil, `{"kind": "cniCacheV1", "containerId": %q, "config": %s, "ifName": "eth0", "networkName": %q,
		"cniArgs": [["K8S_POD_NAME", "web"]], "capabilityArgs": %s, "result": {"cniVersion": "1.0.0", "ips": [%s]}}`,
		podID, config, network, capabilities, strings.Join(ips, ",")), 0o600))
	return path
}

func readNetwork(n *Node, phase statev1.Pod_Phase) (*statev1.Pod, error) {
	record := &statev1.Pod{Id: podID, Phase: phase, Config: &runtimeapi.PodSandboxConfig{}}
	return record, n.readNetwork(record)
}

func TestTheAddIsCRIDockerdsOwn(t *testing.T) {
	n := New(Options{CNICacheDir: t.TempDir()})
	const capabilities = `{"ipRanges": [[{"subnet": ""}]], "portMappings": [{"hostPort": 53, "containerPort": 5353, "protocol": "udp", "hostIP": ""}]}`
	cacheAdd(t, n, "cni-loopback", capabilities, "127.0.0.1/8")
	cacheAdd(t, n, "delegate", `{}`, "192.0.2.1/24")
	own := cacheAdd(t, n, "multus", capabilities, "fd00::7/64", "10.0.0.7/24")

	record, err := readNetwork(n, statev1.Pod_READY)
	require.NoError(t, err)
	assert.Equal(t, []string{"10.0.0.7", "fd00::7"}, record.GetIps())
	assert.Contains(t, string(record.GetAttachment().GetConfig()), `"multus"`)
	assert.JSONEq(t, capabilities, string(record.GetAttachment().GetCapabilities()))
	assert.Equal(t, "web", record.GetAttachment().GetArguments()[0].GetValue())
	assert.Equal(t, runtimeapi.Protocol_UDP, record.GetConfig().GetPortMappings()[0].GetProtocol())

	record, err = readNetwork(n, statev1.Pod_STOPPED)
	require.NoError(t, err)
	assert.Equal(t, statev1.Pod_BROKEN, record.GetPhase(), "it still holds its address")

	require.NoError(t, os.Remove(own))
	cacheAdd(t, n, "second-delegate", `{}`, "192.0.2.2/24")
	_, err = readNetwork(n, statev1.Pod_READY)
	assert.ErrorContains(t, err, "several CNI ADDs")
}

func TestARunningPodNeedsAWholeAdd(t *testing.T) {
	n := New(Options{CNICacheDir: t.TempDir()})
	require.NoError(t, os.Truncate(cacheAdd(t, n, "pods", `{}`, "10.0.0.7/24"), 40))
	_, err := readNetwork(n, statev1.Pod_READY)
	assert.ErrorContains(t, err, "has no CNI ADD for it")
	record, err := readNetwork(n, statev1.Pod_STOPPED)
	require.NoError(t, err)
	assert.Nil(t, record.GetAttachment())

	cacheAdd(t, n, "pods", `{}`)
	_, err = readNetwork(n, statev1.Pod_READY)
	assert.ErrorContains(t, err, "no IP address")
}

func TestAPodOfKubenetIsRefused(t *testing.T) {
	n := New(Options{CNICacheDir: t.TempDir()})
	cacheConfig(t, n, "kubenet", `"type": "bridge"`, `{}`, "10.0.0.7/24")
	for _, phase := range []statev1.Pod_Phase{statev1.Pod_READY, statev1.Pod_STOPPED} {
		_, err := readNetwork(n, phase)
		assert.ErrorContains(t, err, `its network "kubenet" is no list of CNI plugins`)
	}
}

func TestASocketFileAloneIsNoServer(t *testing.T) {
	n := New(Options{Socket: filepath.Join(t.TempDir(), "s")})
	require.NoError(t, n.answers(t.Context()))
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: n.options.Socket})
	require.NoError(t, err)
	assert.ErrorContains(t, n.answers(t.Context()), "still answers at "+n.options.Socket)
	listener.SetUnlinkOnClose(false)
	require.NoError(t, listener.Close())
	assert.NoError(t, n.answers(t.Context()))
}
