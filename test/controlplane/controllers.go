package controlplane

import (
	"testing"

	"github.com/criserver/criserver/test/testbed"
)

// StartControllers adds the controller manager and the scheduler, until the test ends.
func (p *ControlPlane) StartControllers(t *testing.T) {
	n := testbed.Use(t)
	// With an election, each would exit when a busy machine makes it miss its lease.
	kubeconfig, alone := "--kubeconfig="+p.file("kubeconfig"), "--leader-elect=false"
	n.StartProcess("kube-controller-manager", p.Answers(APIServer+"/api/v1/namespaces/default/serviceaccounts/default"),
		"kube-controller-manager", kubeconfig, alone, "--secure-port=0", "--flex-volume-plugin-dir="+volumePluginDir,
		"--root-ca-file="+p.file("apiserver.crt"), "--service-account-private-key-file="+p.file("accounts.key"))
	// The scheduler borrows the API server's certificate, which is for the same address.
	n.StartProcess("kube-scheduler", p.Answers("https://"+NodeIP+":10259/readyz"),
		"kube-scheduler", kubeconfig, alone, "--bind-address="+NodeIP,
		"--tls-cert-file="+p.file("apiserver.crt"), "--tls-private-key-file="+p.file("apiserver.key"))
}
