// Package controlplane makes the testbed's node a Kubernetes cluster of one node.
// A suite that uses it needs the tool "kubernetes".
package controlplane

import (
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/test/testbed"
)

// The node's name and address, the API server's URL, and the node's path there.
const (
	NodeName  = "testbed"
	NodeIP    = "10.87.0.1"
	APIServer = "https://" + NodeIP + ":6443"
	NodePath  = "/api/v1/nodes/" + NodeName
)

const kubeconfig = `apiVersion: v1
kind: Config
clusters: [{name: testbed, cluster: {server: %q, certificate-authority: %q}}]
users: [{name: admin, user: {token: %q}}]
contexts: [{name: testbed, context: {cluster: testbed, user: admin}}]
current-context: testbed
`

// ControlPlane is etcd and an API server, which is enough for pods that name their node.
type ControlPlane struct {
	dir, token string
	// client keeps its connections: a handshake for each poll would take all of an emulated CPU.
	client http.Client
}

func (p *ControlPlane) file(name string) string { return filepath.Join(p.dir, name) }

// Start runs a control plane until the test ends, and sets KUBECONFIG to its administrator's file.
func Start(t *testing.T, apiServerFlags ...string) *ControlPlane {
	n := testbed.Use(t)
	p := &ControlPlane{dir: t.TempDir(), token: rand.Text()}
	p.client = http.Client{Timeout: 30 * time.Second, Transport: &http.Transport{DialTLSContext: p.dialAPIServer, MaxIdleConnsPerHost: 16}}

	// kubelet and the API server both refuse a loopback address.
	n.MustRun("ip", "link", "add", "node0", "up", "type", "bridge")
	t.Cleanup(func() { n.MustRun("ip", "link", "delete", "node0") })
	n.MustRun("ip", "address", "add", NodeIP+"/24", "dev", "node0")

	key, err := rsa.GenerateKey(rand.Reader, 2048)
	require.NoError(t, err)
	for name, content := range map[string]string{
		"accounts.key": string(pem.EncodeToMemory(&pem.Block{Type: "RSA PRIVATE KEY", Bytes: x509.MarshalPKCS1PrivateKey(key)})),
		"tokens":       p.token + ",admin,admin,system:masters\n",
		"kubeconfig":   fmt.Sprintf(kubeconfig, APIServer, p.file("apiserver.crt"), p.token),
	} {
		require.NoError(t, os.WriteFile(p.file(name), []byte(content), 0o600))
	}
	t.Setenv("KUBECONFIG", p.file("kubeconfig"))

	const etcd = "http://127.0.0.1:2379"
	n.StartProcess("etcd", p.Answers(etcd+"/health"), "etcd", "--data-dir="+p.file("etcd"),
		"--listen-client-urls="+etcd, "--advertise-client-urls="+etcd)
	n.StartProcess("kube-apiserver", p.Answers(APIServer+"/api/v1/namespaces/default"), append([]string{
		"kube-apiserver",
		"--etcd-servers=" + etcd, "--cert-dir=" + p.dir, "--token-auth-file=" + p.file("tokens"),
		"--bind-address=" + NodeIP, "--advertise-address=" + NodeIP, "--service-cluster-ip-range=10.96.0.0/24",
		"--service-account-issuer=https://testbed", "--service-account-key-file=" + p.file("accounts.key"),
		"--service-account-signing-key-file=" + p.file("accounts.key"), "--kubelet-preferred-address-types=InternalIP",
	}, apiServerFlags...)...)
	// The API server waits for open connections as it stops.
	t.Cleanup(p.client.CloseIdleConnections)
	return p
}
