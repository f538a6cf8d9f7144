package runtime

import (
	"encoding/json"
	"errors"
	"testing"

	types100 "github.com/containernetworking/cni/pkg/types/100"
	specs "github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/network"
	"github.com/criserver/criserver/proto/statev1"
)

// Result has nothing to give, since the fake plugins keep no cache.
func (fakeCNI) Result(*network.Attachment) (*types100.Result, error) { return nil, nil }

func TestAPrivilegedContainerShowsAsOneWhileTheDaemonFails(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		podID := r.runPod("pod", func(request *runtimeapi.RunPodSandboxRequest) { request.Config.Linux.SecurityContext.Privileged = true })
		id := r.run(podID, "app", "sleep 1000", func(config *runtimeapi.ContainerConfig) { config.Linux.SecurityContext.Privileged = true })
		r.restart()
		r.failing(errors.New("out of order"), "Describe")

		response, err := r.service().ContainerStatus(t.Context(), &runtimeapi.ContainerStatusRequest{ContainerId: id, Verbose: true})
		require.NoError(t, err)
		var info containerInfo
		require.NoError(t, json.Unmarshal([]byte(response.GetInfo()["info"]), &info))
		assert.True(t, info.Config.GetLinux().GetSecurityContext().GetPrivileged())
		assert.Empty(t, info.Config.GetCommand(), "only the daemon has it")
		assert.True(t, info.ConfigIsPartial)
		assert.Contains(t, info.DaemonError, "out of order")
	})
}

func TestAnOldContainerOfAPrivilegedPodShowsAsPrivilegedWhileTheDaemonFails(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		for name, privileged := range map[string]bool{"plain": false, "privileged": true} {
			podID := r.runPod(name, func(request *runtimeapi.RunPodSandboxRequest) {
				request.Config.Linux.SecurityContext.Privileged = privileged
			})
			c, err := r.service().findContainer(r.run(podID, "app", "sleep 1000"))
			require.NoError(t, err)
			old := proto.CloneOf(c.View().Container)
			old.RequestRest = nil
			r.failing(errors.New("out of order"), "Describe")

			info := r.service().containerInfo(t.Context(), c, viewContainer(old))
			assert.Equal(t, privileged, info.Config.GetLinux().GetSecurityContext().GetPrivileged(), name)
			assert.NotEmpty(t, info.DaemonError)
		}
	})
}

func TestTheCommandLineIsSplitAsItWasAskedFor(t *testing.T) {
	line := []string{"entrypoint", "--flag", "argument"}
	spec := &specs.Spec{Process: &specs.Process{Args: line}}
	for name, asked := range map[string]*runtimeapi.ContainerConfig{
		"both": {Command: line[:2], Args: line[2:]}, "command": {Command: line}, "arguments": {Args: line[1:]}, "neither": {},
	} {
		config := viewContainer(&statev1.Container{RequestRest: requestRest(asked)}).config(spec)
		assert.Equal(t, append([]string{}, asked.GetCommand()...), append([]string{}, config.GetCommand()...), name)
		assert.Equal(t, append([]string{}, asked.GetArgs()...), append([]string{}, config.GetArgs()...), name)
	}
	// An NRI plugin may have put a shorter line in its place.
	shortened := viewContainer(&statev1.Container{RequestRest: requestRest(&runtimeapi.ContainerConfig{Args: make([]string, 5)})}).config(spec)
	assert.Equal(t, line, shortened.GetArgs())
}
