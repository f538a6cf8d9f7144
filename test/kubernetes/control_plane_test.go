package kubernetes

import (
	"context"
	"crypto/rand"
	"crypto/rsa"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"github.com/criserver/criserver/test/testbed"
)

const (
	nodeName  = "testbed"
	nodeIP    = "10.87.0.1"
	apiServer = "https://" + nodeIP + ":6443"
	nodePath  = "/api/v1/nodes/" + nodeName
)

const kubeconfig = `apiVersion: v1
kind: Config
clusters: [{name: testbed, cluster: {server: %q, certificate-authority: %q}}]
users: [{name: admin, user: {token: %q}}]
contexts: [{name: testbed, context: {cluster: testbed, user: admin}}]
current-context: testbed
`

const kubeletConfig = `apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
address: %s
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
volumePluginDir: /var/lib/kubelet/volume-plugins
containerLogMaxSize: 64Ki
containerLogMaxFiles: 100
containerLogMonitorInterval: 3s
nodeStatusUpdateFrequency: %s
syncFrequency: 5s
registryPullQPS: 0
# The rest suits a node that shares its disk, swap and kernel with a development machine.
evictionHard: {memory.available: 1Mi}
imageGCHighThresholdPercent: 100
failSwapOn: false
failCgroupV1: false
oomScoreAdj: 0
`

// controlPlane is etcd and an API server. Pods name their node, so it needs no scheduler and no controllers.
type controlPlane struct {
	dir, token string
	// client keeps its connections: a handshake for each poll would take all of an emulated CPU.
	client http.Client
}

func (p *controlPlane) file(name string) string { return filepath.Join(p.dir, name) }

func startControlPlane(t *testing.T) *controlPlane {
	n := testbed.Use(t)
	p := &controlPlane{dir: t.TempDir(), token: rand.Text()}
	p.client = http.Client{Timeout: 30 * time.Second, Transport: &http.Transport{DialTLSContext: p.dialAPIServer, MaxIdleConnsPerHost: 16}}

	// kubelet and the API server both refuse a loopback address.
	n.MustRun("ip", "link", "add", "node0", "up", "type", "bridge")
	t.Cleanup(func() { n.MustRun("ip", "link", "delete", "node0") })
	n.MustRun("ip", "address", "add", nodeIP+"/24", "dev", "node0")
	shieldSysctls(t)

	key, err := rsa.GenerateKey(rand.Reader, 2048)
	require.NoError(t, err)
	for name, content := range map[string]string{
		"accounts.key": string(pem.EncodeToMemory(&pem.Block{Type: "RSA PRIVATE KEY", Bytes: x509.MarshalPKCS1PrivateKey(key)})),
		"tokens":       p.token + ",admin,admin,system:masters\n",
		"kubeconfig":   fmt.Sprintf(kubeconfig, apiServer, p.file("apiserver.crt"), p.token),
		"kubelet.yaml": fmt.Sprintf(kubeletConfig, nodeIP, pace().nodeStatusEvery),
	} {
		require.NoError(t, os.WriteFile(p.file(name), []byte(content), 0o600))
	}
	t.Setenv("KUBECONFIG", p.file("kubeconfig"))

	const etcd = "http://127.0.0.1:2379"
	n.StartProcess("etcd", p.answers(etcd+"/health"), "etcd", "--data-dir="+p.file("etcd"),
		"--listen-client-urls="+etcd, "--advertise-client-urls="+etcd)
	n.StartProcess("kube-apiserver", p.answers(apiServer+"/api/v1/namespaces/default"), "kube-apiserver",
		"--etcd-servers="+etcd, "--cert-dir="+p.dir, "--token-auth-file="+p.file("tokens"),
		"--bind-address="+nodeIP, "--advertise-address="+nodeIP, "--service-cluster-ip-range=10.96.0.0/24",
		"--service-account-issuer=https://testbed", "--service-account-key-file="+p.file("accounts.key"),
		"--service-account-signing-key-file="+p.file("accounts.key"), "--disable-admission-plugins=ServiceAccount",
		"--kubelet-preferred-address-types=InternalIP", "--feature-gates=ImageVolume=true")
	// The API server waits for open connections as it stops.
	t.Cleanup(p.client.CloseIdleConnections)
	return p
}

// shieldSysctls covers the machine-wide settings that kubelet rewrites with private copies.
func shieldSysctls(t *testing.T) {
	dir := t.TempDir()
	for _, name := range []string{
		"vm/overcommit_memory", "vm/panic_on_oom", "kernel/panic", "kernel/panic_on_oops", "kernel/keys/root_maxkeys", "kernel/keys/root_maxbytes",
	} {
		setting, private := filepath.Join("/proc/sys", name), filepath.Join(dir, filepath.Base(name))
		value, err := os.ReadFile(setting)
		require.NoError(t, err)
		require.NoError(t, os.WriteFile(private, value, 0o644))
		require.NoError(t, unix.Mount(private, setting, "", unix.MS_BIND, ""))
		t.Cleanup(func() { assert.NoError(t, unix.Unmount(setting, unix.MNT_DETACH)) })
	}
}

// startKubelet runs kubelet, with further feature gates, until the test ends.
func (p *controlPlane) startKubelet(t *testing.T, gates ...string) *testbed.Process {
	c := p.use(t)
	// The last kubelet's Node would still say Ready.
	c.kubectl("delete", "node", nodeName, "--ignore-not-found")
	kubelet := c.StartProcess("kubelet", p.answers("http://127.0.0.1:10248/healthz"), "kubelet",
		"--config="+p.file("kubelet.yaml"), "--kubeconfig="+p.file("kubeconfig"), "--container-runtime-endpoint=unix://"+c.Socket,
		"--hostname-override="+nodeName, "--node-ip="+nodeIP, "--housekeeping-interval=5s",
		"--feature-gates="+strings.Join(append(gates, "ImageVolume=true"), ","))
	c.waitNodeReady(corev1.ConditionTrue)
	return kubelet
}

func (p *controlPlane) answers(url string) func(context.Context) error {
	return func(ctx context.Context) error {
		_, err := p.fetch(ctx, url)
		return err
	}
}

// dialAPIServer trusts the certificate that the API server makes as it starts.
func (p *controlPlane) dialAPIServer(ctx context.Context, network, address string) (net.Conn, error) {
	certificate, err := os.ReadFile(p.file("apiserver.crt"))
	if err != nil {
		return nil, err
	}
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(certificate)
	return (&tls.Dialer{Config: &tls.Config{RootCAs: roots}}).DialContext(ctx, network, address)
}

// fetch reads a URL of the node. Polling through kubectl would take most of a core.
func (p *controlPlane) fetch(ctx context.Context, url string) ([]byte, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, http.NoBody)
	if err != nil {
		return nil, err
	}
	if strings.HasPrefix(url, apiServer) {
		request.Header.Set("Authorization", "Bearer "+p.token)
	} else {
		// A pod's address or host port is to be reached anew.
		request.Close = true
	}
	response, err := p.client.Do(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err == nil && response.StatusCode != http.StatusOK {
		err = fmt.Errorf("%s: %s: %s", url, response.Status, body)
	}
	return body, err
}

// waitFor polls an API path until check accepts the object, and returns that object.
func waitFor[Object any](c *cluster, what, path string, check func(*Object) error) *Object {
	c.t.Helper()
	var object *Object
	testbed.Eventually(c.t, what, func() error {
		body, err := c.plane.fetch(context.Background(), apiServer+path)
		if err != nil {
			return err
		}
		object = new(Object)
		if err := json.Unmarshal(body, object); err != nil {
			return err
		}
		return check(object)
	})
	return object
}
