package cluster

import (
	"fmt"
	"net"
	"slices"
	"strings"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/test/testbed"
)

// networkPaths are the host paths that Flannel mounts with no type, so that the runtime has to create them.
var networkPaths = []string{"/run/flannel", "/etc/cni/net.d", "/opt/cni/bin"}

// installAddOns adds the network. kubeadm has added kube-proxy, through which the network's agent reaches the API server.
func (c *cluster) installAddOns() {
	for _, node := range c.nodes() {
		for _, path := range networkPaths {
			require.Equal(c.t, 1, node.Run("test", "-e", path).ExitCode, "%s must be missing on %s", path, node.Name)
		}
		c.kubectlWait("wait", "node/"+node.Name, "--for=condition=Ready=false")
	}
	c.kubectl("create", "--filename=testdata/network/daemonset.yaml")
	c.waitAddOns()
}

func (c *cluster) waitAddOns() {
	c.kubectlWait("wait", "nodes", "--all", "--for=condition=Ready")
	c.kubectlWait("wait", "--namespace=kube-system", "daemonset/kube-proxy", "daemonset/network", "--for=jsonpath={.status.numberReady}=2")
}

// deployWeb runs a server on each node, which answers with that node's name, and one Service for both.
func (c *cluster) deployWeb() {
	c.kubectl("create", "--filename=testdata/web.yaml")
	c.waitWeb()
}

func (c *cluster) waitWeb() {
	c.kubectlWait("wait", "deployments", "--all", "--for=jsonpath={.status.readyReplicas}=1")
	for _, node := range c.nodes() {
		assert.Contains(c.t, c.kubectl("logs", "deployment/"+node.Name), "serving on "+node.Name)
	}
}

// client runs a script somewhere in the cluster.
type client func(script string) testbed.Result

func (c *cluster) inPod(node *testbed.Machine) client {
	return func(script string) testbed.Result {
		return c.controlPlane.Run("kubectl", "exec", "deployment/"+node.Name, "--", "sh", "-c", script)
	}
}

func onNode(node *testbed.Machine) client {
	return func(script string) testbed.Result { return node.Run("sh", "-c", script) }
}

// waitAnswers waits until a run of requests all succeed, and are answered by just those nodes.
// Routes and kube-proxy's rules follow a pod's readiness by a moment.
func (c *cluster) waitAnswers(what string, from client, url string, nodes ...string) {
	c.t.Helper()
	script := fmt.Sprintf("for i in $(seq 12); do busybox timeout 20 busybox wget -q -O- %s || { echo failure; break; }; done | sort -u", url)
	c.eventually(fmt.Sprintf("%s at %s to answer from %s", what, url, nodes), func() (string, bool) {
		result := from(script)
		return result.Stdout + result.Stderr, slices.Equal(slices.Sorted(slices.Values(nodes)), strings.Fields(result.Stdout))
	})
}

func (c *cluster) other(node *testbed.Machine) *testbed.Machine {
	if node == c.worker {
		return c.controlPlane
	}
	return c.worker
}

func (c *cluster) checkPodToPod() {
	for _, node := range c.nodes() {
		address := c.kubectl("get", "pods", "--selector=node="+node.Name, "--output=jsonpath={.items[*].status.podIP}")
		_, subnet, err := net.ParseCIDR(c.kubectl("get", "node", node.Name, "--output=jsonpath={.spec.podCIDR}"))
		require.NoError(c.t, err)
		require.True(c.t, subnet.Contains(net.ParseIP(address)), "%q must be in %s, the range of %s", address, subnet, node.Name)
		c.waitAnswers("the pod on "+node.Name, c.inPod(c.other(node)), "http://"+address+":8080", node.Name)
	}
}

func (c *cluster) serviceURL() string {
	return c.kubectl("get", "service", "web", "--output=jsonpath=http://{.spec.clusterIP}")
}

func (c *cluster) checkService() {
	for _, node := range c.nodes() {
		c.waitAnswers("the Service from "+node.Name, c.inPod(node), c.serviceURL(), c.controlPlane.Name, c.worker.Name)
	}
}

func (c *cluster) checkNodePort() {
	port := c.kubectl("get", "service", "web", "--output=jsonpath={.spec.ports[0].nodePort}")
	for _, node := range c.nodes() {
		c.waitAnswers("the NodePort", onNode(c.other(node)), "http://"+net.JoinHostPort(node.Address, port), c.controlPlane.Name, c.worker.Name)
	}
}
