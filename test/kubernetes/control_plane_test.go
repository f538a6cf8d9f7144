package kubernetes

import (
	"fmt"
	"strings"
	"testing"

	"github.com/criserver/criserver/test/controlplane"
	"github.com/criserver/criserver/test/testbed"
)

const (
	nodeName  = controlplane.NodeName
	nodeIP    = controlplane.NodeIP
	apiServer = controlplane.APIServer
	nodePath  = controlplane.NodePath
)

// kubeletConfig shortens what the scenarios wait for.
const kubeletConfig = `containerLogMaxSize: 64Ki
containerLogMaxFiles: 100
containerLogMonitorInterval: 3s
nodeStatusUpdateFrequency: %s
syncFrequency: 5s
registryPullQPS: 0
`

// controlPlane has no scheduler and no controllers: pods name their node, and have no service account.
type controlPlane struct{ *controlplane.ControlPlane }

func startControlPlane(t *testing.T) *controlPlane {
	return &controlPlane{controlplane.Start(t, "--disable-admission-plugins=ServiceAccount", "--feature-gates=ImageVolume=true")}
}

// startKubelet runs kubelet, with further feature gates, until the test ends.
func (p *controlPlane) startKubelet(t *testing.T, gates ...string) *testbed.Process {
	return p.StartKubelet(t, fmt.Sprintf(kubeletConfig, pace().nodeStatusEvery),
		"--housekeeping-interval=5s", "--feature-gates="+strings.Join(append(gates, "ImageVolume=true"), ","))
}

// waitFor polls an API path until check accepts the object, and returns that object.
func waitFor[Object any](c *cluster, what, path string, check func(*Object) error) *Object {
	c.t.Helper()
	return controlplane.WaitFor(c.t, c.plane.ControlPlane, what, path, check)
}
