package network

import (
	"context"
	"encoding/json"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/types"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/errclass"
)

func TestPluginsGetArgumentsAndCapabilities(t *testing.T) {
	node := newFakeNode(t, "1.0.0")
	cni := NewCNI(node.options)
	attachment, err := cni.Plan("a", node.dir+"/gone", &runtimeapi.PodSandboxConfig{
		Metadata:    &runtimeapi.PodSandboxMetadata{Name: "web;IP=10.0.0.9", Namespace: "shop", Uid: "u=1"},
		Annotations: map[string]string{ingressAnnotation: "10M", egressAnnotation: "1P", "note": "a;b=c"},
		DnsConfig:   &runtimeapi.DNSConfig{Servers: []string{"10.96.0.10"}, Searches: []string{"svc"}, Options: []string{"ndots:5"}},
		PortMappings: []*runtimeapi.PortMapping{
			{ContainerPort: 80},
			{ContainerPort: 53, HostPort: 5353, Protocol: runtimeapi.Protocol_UDP, HostIp: "127.0.0.1"},
		},
	}, []string{"10.0.0.0/24", "fd00::/64"}, "/kubepods/a")
	require.NoError(t, err)
	_, err = cni.Add(t.Context(), attachment)
	require.NoError(t, err)
	node.write("conf/10-fake.conflist", `{"cniVersion": "1.0.0", "name": "another", "type": "fake"}`)
	require.NoError(t, cni.Del(t.Context(), attachment))

	for _, call := range []string{"ADD.a", "DEL.a"} {
		assert.Equal(t, "IgnoreUnknown=1;K8S_POD_NAMESPACE=shop;K8S_POD_NAME=web%3BIP%3D10.0.0.9;K8S_POD_INFRA_CONTAINER_ID=a;K8S_POD_UID=u%3D1", node.read(call+".args"))
		var sent struct {
			Name          string
			RuntimeConfig json.RawMessage
		}
		require.NoError(t, json.Unmarshal([]byte(node.read(call+".stdin")), &sent))
		assert.Equal(t, "pods", sent.Name)
		assert.JSONEq(t, `{
			"portMappings": [{"hostPort": 5353, "containerPort": 53, "protocol": "udp", "hostIP": "127.0.0.1"}],
			"bandwidth": {"ingressRate": 10000000, "ingressBurst": 4294967295, "egressRate": 1000000000000000, "egressBurst": 4294967295},
			"ipRanges": [[{"subnet": "10.0.0.0/24"}], [{"subnet": "fd00::/64"}]],
			"dns": {"servers": ["10.96.0.10"], "searches": ["svc"], "options": ["ndots:5"]},
			"io.kubernetes.cri.pod-annotations": {"kubernetes.io/ingress-bandwidth": "10M", "kubernetes.io/egress-bandwidth": "1P", "note": "a;b=c"},
			"cgroupPath": "/kubepods/a"}`, string(sent.RuntimeConfig))
		assert.Contains(t, string(sent.RuntimeConfig), ":1000000000000000", "plugins read integers, not exponents")
	}
	assert.Empty(t, node.read("DEL.a.netns"), "a namespace that is gone is not named")
}

func TestPlanRefusesBadFields(t *testing.T) {
	cni := NewCNI(newFakeNode(t, "1.0.0").options)
	for field, mapping := range map[string]*runtimeapi.PortMapping{
		"host_port":      {HostPort: -1, ContainerPort: 80},
		"container_port": {HostPort: 80},
		"protocol":       {HostPort: 80, ContainerPort: 80, Protocol: 9},
	} {
		_, err := cni.Plan("a", "", &runtimeapi.PodSandboxConfig{PortMappings: []*runtimeapi.PortMapping{mapping}}, nil, "")
		require.ErrorIs(t, err, errclass.Invalid)
		require.ErrorContains(t, err, "port_mappings[0]."+field)
	}
	for _, rate := range []string{"", "fast", "-1M", "999", "2P", "1e999999999", "1E-999999999"} {
		_, err := cni.Plan("a", "", &runtimeapi.PodSandboxConfig{Annotations: map[string]string{egressAnnotation: rate}}, nil, "")
		require.ErrorIs(t, err, errclass.Invalid, rate)
		require.ErrorContains(t, err, egressAnnotation)
	}
}

func TestPlanTakesWhatKubernetesLeavesUnchecked(t *testing.T) {
	cni := NewCNI(newFakeNode(t, "1.0.0").options)
	attachment, err := cni.Plan("a", "", &runtimeapi.PodSandboxConfig{
		Annotations: map[string]string{ingressAnnotation: "999.5", egressAnnotation: "1e+0006"},
		PortMappings: []*runtimeapi.PortMapping{
			{HostPort: 80, ContainerPort: 80, HostIp: "localhost"},
			{HostPort: 81, ContainerPort: 81, HostIp: "fe80::1%eth0"},
			{HostPort: 82, ContainerPort: 82},
		},
	}, nil, "")
	require.NoError(t, err)
	var planned capabilities
	require.NoError(t, json.Unmarshal(attachment.Capabilities, &planned))
	assert.Equal(t, []portMapping{{HostPort: 82, ContainerPort: 82, Protocol: "tcp"}}, planned.PortMappings)
	assert.Equal(t, bandwidth{1000, burstBits, 1000000, burstBits}, planned.Bandwidth)
}

func TestPluginFailuresAreExplained(t *testing.T) {
	node := newFakeNode(t, "1.0.0")
	cni := NewCNI(node.options)
	for fault, hook := range map[string]string{
		"pool is empty":           `echo '{"code": 11, "msg": "pool is empty"}'; exit 1`,
		`status 2, saying "oops"`: `echo oops >&2; exit 2`,
		"no IP address":           `echo '{"ips": [null]}'; exit`,
		"invalid character":       `echo garbage; exit`,
	} {
		node.write("ADD.hook", hook)
		_, err := cni.Add(t.Context(), node.plan(cni, "a"))
		require.ErrorContains(t, err, fault)
	}
}

func TestHungPluginIsKilledWithItsChildren(t *testing.T) {
	t.Parallel()
	node := newFakeNode(t, "1.0.0")
	attachment := node.add(NewCNI(node.options), "a")
	node.write("DEL.hook", hang)
	hasty := node.options
	hasty.Timeout = 5 * time.Second
	require.ErrorIs(t, NewCNI(hasty).Del(t.Context(), attachment), context.DeadlineExceeded)
	node.waitHung("DEL.a")
	node.waitKilled("DEL.a")
	node.remove("DEL.hook")
	require.NoError(t, NewCNI(node.options).Del(t.Context(), attachment))
}

func TestDelCached(t *testing.T) {
	node := newFakeNode(t, "1.0.0")
	cni := NewCNI(node.options)
	node.add(cni, "a")
	node.add(cni, "b")
	node.write("conf/10-fake.conflist", `{"cniVersion": "1.0.0", "name": "another", "type": "fake"}`)
	require.Error(t, cni.DelCached(t.Context(), ""))
	require.NoError(t, cni.DelCached(t.Context(), "a"))
	require.NoError(t, cni.DelCached(t.Context(), "uncached"))
	assert.Equal(t, []string{"ADD.a", "ADD.b", "DEL.a", "DEL.uncached"}, node.calls())
	assert.Contains(t, node.read("DEL.a.stdin"), `"name":"pods"`)
	assert.Equal(t, node.read("ADD.a.args"), node.read("DEL.a.args"))
	assert.Contains(t, node.read("DEL.uncached.stdin"), `"name":"another"`)
}

func validAttachments(node fakeNode) (ids []string) {
	var sent struct {
		Valid []types.GCAttachment `json:"cni.dev/valid-attachments"`
	}
	require.NoError(node, json.Unmarshal([]byte(node.read("GC.stdin")), &sent))
	for _, attachment := range sent.Valid {
		ids = append(ids, attachment.ContainerID+"/"+attachment.IfName)
	}
	return ids
}

func TestGCFreesOnlyOurDeadPods(t *testing.T) {
	node := newFakeNode(t, "1.1.0")
	cni := NewCNI(node.options)
	node.add(cni, "live")
	node.add(cni, "dead")
	other := node.options
	other.Owner = "/var/lib/theirs"
	node.add(NewCNI(other), "sibling")
	stranger := node.plan(cni, "stranger")
	stranger.Capabilities = nil
	_, err := cni.Add(t.Context(), stranger)
	require.NoError(t, err)
	defer func(dir string) { libcni.CacheDir = dir }(libcni.CacheDir)
	libcni.CacheDir = t.TempDir()
	other.CacheDir = libcni.CacheDir
	node.add(NewCNI(other), "builtin")
	node.remove("calls")

	require.NoError(t, cni.GC(t.Context(), func() []string { return []string{"live", "starting"} }))
	assert.Equal(t, []string{"DEL.dead", "GC"}, node.calls())
	assert.ElementsMatch(t, []string{"live/eth0", "starting/eth0", "sibling/eth0", "stranger/eth0", "builtin/eth0"}, validAttachments(node))
	cached, err := os.ReadDir(filepath.Join(node.options.CacheDir, "results"))
	require.NoError(t, err)
	assert.Len(t, cached, 3)
}

func TestHungAddAndWaitingGCDelayNoOtherPod(t *testing.T) {
	t.Parallel()
	node := newFakeNode(t, "1.1.0")
	node.write("ADD.stuck.hook", hang)
	cni := NewCNI(node.options)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	stuck, collected, attachment := make(chan error, 1), make(chan error, 1), node.plan(cni, "stuck")
	go func() {
		_, err := cni.Add(ctx, attachment)
		stuck <- err
	}()
	node.waitHung("ADD.stuck")
	go func() { collected <- cni.GC(t.Context(), func() []string { return []string{"stuck"} }) }()

	require.NoError(t, cni.Del(t.Context(), node.add(cni, "other")))
	assert.NotContains(t, node.calls(), "GC", "GC must not overlap an ADD")
	cancel()
	require.ErrorIs(t, <-stuck, context.Canceled)
	node.waitKilled("ADD.stuck")
	require.NoError(t, <-collected)
	assert.Equal(t, []string{"stuck/eth0"}, validAttachments(node))
}

func TestHungGCGivesWayToAPod(t *testing.T) {
	t.Parallel()
	node := newFakeNode(t, "1.1.0")
	node.write("GC.hook", "rm GC.hook; echo $$ > GC.pid; "+hang)
	node.write("ADD.hook", `if kill -0 "$(cat GC.pid)"; then echo overlapped >&2; exit 1; fi`)
	cni := NewCNI(node.options)
	collected := make(chan error, 1)
	go func() { collected <- cni.GC(t.Context(), func() []string { return []string{"a"} }) }()
	node.waitHung("GC")
	node.add(cni, "a")
	require.NoError(t, <-collected)
	assert.Equal(t, []string{"GC", "ADD.a", "GC"}, node.calls())
}
