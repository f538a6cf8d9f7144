// Package cluster builds a cluster of two nodes with kubeadm, on the server's default settings.
// The control plane is on BACKEND, and the worker is on the other backend.
package cluster

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/test/testbed"
)

func TestMain(m *testing.M) {
	// etcd comes first on the PATH, because the tool "kubernetes" has an older one.
	testbed.Main(m, testbed.TwoNodes(), testbed.DefaultSettings(), testbed.Needs("etcd", "kubernetes"))
}

// TestCluster follows one cluster through its life. Each step needs those before it.
func TestCluster(t *testing.T) {
	t.Setenv("KUBECONFIG", "/etc/kubernetes/admin.conf")
	for _, step := range []struct {
		name string
		run  func(*cluster)
	}{
		{"Prepare", (*cluster).prepare},
		{"Init", (*cluster).initControlPlane},
		{"Join", (*cluster).joinWorker},
		{"AddOns", (*cluster).installAddOns},
		{"Deploy", (*cluster).deployWeb},
		{"PodToPod", (*cluster).checkPodToPod},
		{"Service", (*cluster).checkService},
		{"NodePort", (*cluster).checkNodePort},
		{"Drain", (*cluster).drainWorker},
		{"ResetWorker", (*cluster).resetWorker},
		{"Rejoin", (*cluster).rejoinWorker},
		{"Reset", (*cluster).resetAll},
		{"SandboxImage", (*cluster).checkSandboxImage},
	} {
		if !t.Run(step.name, func(t *testing.T) { step.run(use(t)) }) {
			t.FailNow()
		}
	}
}

// patience is how long a wait lasts. It ends before [testbed.MachinePatience], so that kubectl says what it waited for.
const patience = 5 * testbed.Patience

// cluster is one step's handle on the cluster.
type cluster struct {
	t                    *testing.T
	registry             *testbed.Registry
	controlPlane, worker *testbed.Machine
}

func use(t *testing.T) *cluster {
	n := testbed.Use(t)
	c := &cluster{t: t, registry: n.Registry}
	c.controlPlane, c.worker = n.Machines()
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(c.controlPlane.Run("kubectl", "get", "nodes,pods", "--all-namespaces", "--output=wide").Stdout)
			t.Log(c.controlPlane.Run("kubectl", "events", "--all-namespaces", "--types=Warning").Stdout)
		}
	})
	return c
}

func (c *cluster) nodes() []*testbed.Machine { return []*testbed.Machine{c.controlPlane, c.worker} }

func (c *cluster) kubectl(args ...string) string {
	c.t.Helper()
	return c.controlPlane.MustRun("kubectl", args...)
}

// kubectlWait runs a kubectl command that waits.
func (c *cluster) kubectlWait(args ...string) {
	c.t.Helper()
	c.kubectl(append(args, "--timeout="+patience.String())...)
}

// eventually retries check until it reports that it is done. Otherwise it fails with what check last saw.
func (c *cluster) eventually(what string, check func() (seen string, done bool)) {
	c.t.Helper()
	for deadline := time.Now().Add(patience); ; time.Sleep(time.Second) {
		seen, done := check()
		if done {
			return
		}
		require.True(c.t, time.Now().Before(deadline), "gave up waiting for %s:\n%s", what, seen)
	}
}

// sh runs a script on a node, and returns the words that it prints.
func sh(node *testbed.Machine, script string) []string {
	return strings.Fields(node.MustRun("sh", "-euc", script))
}
