package upgrade

import (
	"encoding/json"
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

// The release did not record a container's security context, so it is worked out from what the daemon has.
func TestTheReleasesPrivilegedContainersShowAsSuch(t *testing.T) {
	n := testbed.Use(t)
	installRelease(t, n)
	pod := n.RunPod(func(config *runtimeapi.PodSandboxConfig) { config.Linux.SecurityContext.Privileged = true })
	privileged := func(config *runtimeapi.ContainerConfig) { config.Linux.SecurityContext.Privileged = true }
	containers := []*testbed.Container{pod.Start(), pod.Start(privileged), pod.Create(), pod.Create(privileged)}
	n.Server.Replace(current)

	for _, c := range containers {
		testbed.Eventually(t, "a busy daemon to answer in time", func() error {
			reply, err := n.Runtime.ContainerStatus(t.Context(), &runtimeapi.ContainerStatusRequest{ContainerId: c.ID, Verbose: true})
			require.NoError(t, err)
			var info struct {
				Config          *runtimeapi.ContainerConfig
				ConfigIsPartial bool
				DaemonError     string
			}
			require.NoError(t, json.Unmarshal([]byte(reply.GetInfo()["info"]), &info))
			if info.DaemonError != "" {
				return errors.New(info.DaemonError)
			}
			assert.True(t, info.ConfigIsPartial)
			assert.Equal(t, c.Config.GetLinux().GetSecurityContext().GetPrivileged(), info.Config.GetLinux().GetSecurityContext().GetPrivileged())
			assert.Equal(t, c.Config.GetCommand(), info.Config.GetCommand())
			return nil
		})
	}
}
