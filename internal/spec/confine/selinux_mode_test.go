package confine

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
)

func TestSELinuxModes(t *testing.T) {
	policy := Labels{"system_u:system_r:container_t:s0:c1,c2", "system_u:object_r:container_file_t:s0:c1,c2"}
	original := initLabels
	defer func() { initLabels = original }()
	initLabels = func([]string) (string, string, error) { return policy.Process, policy.Mount, nil }

	for selinux, want := range map[SELinux]struct {
		labels  Labels
		refused bool
	}{
		{"auto", true}:      {labels: policy},
		{SELinuxOn, true}:   {labels: policy},
		{SELinuxOff, true}:  {},
		{"auto", false}:     {},
		{SELinuxOn, false}:  {refused: true},
		{SELinuxOff, false}: {},
	} {
		labels, err := selinux.PodLabels(nil)
		require.NoError(t, err)
		labels.Release()
		assert.Equal(t, want.labels, labels, selinux)
		assert.Equal(t, want.refused, selinux.CheckKernel() != nil, selinux)
		assert.Equal(t, selinux.Mode == SELinuxOn, selinux.CheckDaemon(&backend.Facts{IgnoresSELinux: true}) != nil, selinux)
		require.NoError(t, selinux.CheckDaemon(&backend.Facts{}))
	}

	off := Node{SELinux: SELinux{SELinuxOff, true}}
	asked := &runtimeapi.SELinuxOption{Type: "spc_t"}
	labels, err := off.SELinux.PodLabels(asked)
	require.NoError(t, err)
	security, err := off.Container(&runtimeapi.LinuxContainerSecurityContext{SelinuxOptions: asked}, labels)
	require.NoError(t, err)
	assert.Empty(t, security.ProcessLabel+security.MountLabel, "options are accepted, and have no effect")

	security, err = off.Container(nil, policy)
	require.NoError(t, err)
	assert.Equal(t, policy.Process, security.ProcessLabel, "a pod from before the switch keeps its labels")
}
