package contract

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

func reportedCgroupDriver(t *testing.T, client *testbed.Client) (runtimeapi.CgroupDriver, error) {
	response, err := client.Runtime.RuntimeConfig(t.Context(), &runtimeapi.RuntimeConfigRequest{})
	return response.GetLinux().GetCgroupDriver(), err
}

func TestRuntimeConfigGivesTheCgroupDriver(t *testing.T) {
	n := testbed.Use(t)
	usual, other, otherName := runtimeapi.CgroupDriver_CGROUPFS, runtimeapi.CgroupDriver_SYSTEMD, "systemd"
	if testbed.SystemdCgroups() {
		usual, other, otherName = other, usual, "cgroupfs"
	}
	driver, err := reportedCgroupDriver(t, n.Client)
	require.NoError(t, err)
	assert.Equal(t, usual, driver)

	server := n.LaunchServer()
	server.Launch("--cgroup-driver=" + otherName)
	if testbed.IsDocker() {
		testbed.Eventually(t, "the server to see that Docker disagrees", func() error {
			if _, err = reportedCgroupDriver(t, server.Client); err == nil {
				return assert.AnError
			}
			return nil
		})
		assertRefusal(t, err, codes.FailedPrecondition, "--cgroup-driver", otherName)
		return
	}
	server.Launch()
	driver, err = reportedCgroupDriver(t, server.Client)
	require.NoError(t, err)
	assert.Equal(t, other, driver, "the choice is saved")
}

func TestRuntimeConfigKeepsThePodCIDRs(t *testing.T) {
	testbed.SameOnEveryStack(t)
	server := testbed.Use(t).NewServer()
	update := func(cidr string) error {
		_, err := server.Runtime.UpdateRuntimeConfig(t.Context(), &runtimeapi.UpdateRuntimeConfigRequest{
			RuntimeConfig: &runtimeapi.RuntimeConfig{NetworkConfig: &runtimeapi.NetworkConfig{PodCidr: cidr}},
		})
		return err
	}
	require.NoError(t, update("10.244.1.0/24,fd00:1::/64"))
	require.NoError(t, update(""))
	assertRefusal(t, update("10.244.2.0/24,10.244.3.0"), codes.InvalidArgument, "pod_cidr", "10.244.3.0")
	server.Restart()

	var info struct{ PodCIDRs []string }
	require.NoError(t, json.Unmarshal([]byte(runtimeStatus(t, server.Client).GetInfo()["criserver"]), &info))
	assert.Equal(t, []string{"10.244.1.0/24", "fd00:1::/64"}, info.PodCIDRs)
}
