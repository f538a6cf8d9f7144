package docker

import (
	"testing"

	"github.com/docker/docker/api/types/system"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
)

func TestASandboxThatWouldGetTheNodesDevicesIsRefused(t *testing.T) {
	b, fake := connectFake(t, "1.48")
	fake.info.Runtimes["kata"] = system.RuntimeWithStatus{}
	b.SetHandlers(backend.Handlers{Entries: map[string]backend.HandlerEntry{"kata": {Settings: backend.HandlerSettings{NoHostDevices: true}}}})
	facts, err := b.Connect(t.Context())
	require.NoError(t, err)
	require.Len(t, facts.HandlerFaults, 1)
	assert.Contains(t, facts.HandlerFaults[0].Problem, "refuses privileged containers")

	c := testContainer(t)
	c.Pod.Handler, _ = facts.Handler("kata")
	c.Config.Linux = &runtimeapi.LinuxContainerConfig{SecurityContext: &runtimeapi.LinuxContainerSecurityContext{Privileged: true}}
	_, err = b.Create(t.Context(), c)
	require.ErrorIs(t, err, errclass.Unsupported)
	assert.ErrorContains(t, err, "privileged-without-host-devices")
}

func TestAWritableCgroupNeedsDocker28(t *testing.T) {
	c := testContainer(t)
	c.Pod.Handler.Settings.CgroupWritable = true
	b, _ := connectFake(t, "1.48")
	request, err := b.containerRequest(b.current.Load(), c)
	require.NoError(t, err)
	assert.Contains(t, request.HostConfig.SecurityOpt, "writable-cgroups=true")

	b, _ = connectFake(t, "1.47")
	_, err = b.containerRequest(b.current.Load(), c)
	assert.ErrorIs(t, err, errclass.Unsupported)
}
