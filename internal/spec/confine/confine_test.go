package confine

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/errclass"
)

func TestCapabilities(t *testing.T) {
	node := Node{Held: []string{"CAP_CHOWN", "CAP_KILL", "CAP_NET_ADMIN"}}
	for name, c := range map[string]struct{ add, drop, want []string }{
		"default":          {want: []string{"CAP_CHOWN", "CAP_KILL"}},
		"any spelling":     {add: []string{"cap_net_admin"}, drop: []string{"Kill"}, want: []string{"CAP_CHOWN", "CAP_NET_ADMIN"}},
		"all but one":      {add: []string{"ALL"}, drop: []string{"CHOWN"}, want: []string{"CAP_KILL", "CAP_NET_ADMIN"}},
		"none but one":     {add: []string{"NET_ADMIN"}, drop: []string{"ALL"}, want: []string{"CAP_NET_ADMIN"}},
		"unknown names":    {add: []string{"FLY", ""}, drop: []string{"KILLL"}, want: []string{"CAP_CHOWN", "CAP_KILL"}},
		"a drop beats add": {add: []string{"ALL", "KILL"}, drop: []string{"ALL", "KILL"}},
	} {
		granted, _, err := node.Capabilities(&runtimeapi.Capability{AddCapabilities: c.add, DropCapabilities: c.drop}, false)
		require.NoError(t, err, name)
		assert.Equal(t, c.want, granted, name)
	}
	_, _, err := node.Capabilities(&runtimeapi.Capability{AddCapabilities: []string{"SYS_RESOURCE"}}, false)
	require.ErrorIs(t, err, errclass.Unsupported)
	granted, _, err := node.Capabilities(nil, true)
	require.NoError(t, err)
	assert.Equal(t, node.Held, granted)
}

func TestACapabilityNewerThanTheKernelIsIgnored(t *testing.T) {
	all := kernelCapabilities
	t.Cleanup(func() { kernelCapabilities = all })
	kernelCapabilities = []string{"CAP_SYS_ADMIN"}
	granted, _, err := Node{Held: kernelCapabilities}.Capabilities(&runtimeapi.Capability{AddCapabilities: []string{"BPF", "SYS_ADMIN"}}, false)
	require.NoError(t, err)
	assert.Equal(t, []string{"CAP_SYS_ADMIN"}, granted)
}

func TestASeccompProfileThatWouldFilterNothingIsRefused(t *testing.T) {
	path := filepath.Join(t.TempDir(), "profile.json")
	for content, valid := range map[string]bool{`{"defaultAction":"SCMP_ACT_ALLOW"}`: true, `{}`: false, `null`: false, ``: false} {
		require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
		profile, err := seccomp(nil, "localhost/"+path)
		if valid {
			require.NoError(t, err)
			assert.Equal(t, content, profile.Localhost)
		} else {
			assert.ErrorIs(t, err, errclass.Invalid, content)
		}
	}
}

func TestSELinuxOptionsReplaceOnlyWhatTheySet(t *testing.T) {
	pod := Labels{"system_u:system_r:container_t:s0:c1,c2", "system_u:object_r:container_file_t:s0:c1,c2"}
	got, err := pod.replace(&runtimeapi.SELinuxOption{Type: "spc_t"})
	require.NoError(t, err)
	assert.Equal(t, Labels{"system_u:system_r:spc_t:s0:c1,c2", pod.Mount}, got)

	got, err = pod.replace(&runtimeapi.SELinuxOption{User: "user_u", Level: "s0:c3,c4"})
	require.NoError(t, err)
	assert.Equal(t, Labels{"user_u:system_r:container_t:s0:c3,c4", "user_u:object_r:container_file_t:s0:c3,c4"}, got)
}

func TestPrivilegedLiftsOnlyTheDefaultAppArmorProfile(t *testing.T) {
	context := &runtimeapi.LinuxContainerSecurityContext{Privileged: true}
	security, err := Node{AppArmor: true}.Container(context, Labels{})
	require.NoError(t, err)
	assert.Equal(t, unconfined, security.AppArmor)

	context.Apparmor = &runtimeapi.SecurityProfile{ProfileType: runtimeapi.SecurityProfile_Localhost, LocalhostRef: "strict"}
	_, err = Node{}.Container(context, Labels{})
	require.ErrorIs(t, err, errclass.Unsupported, "a profile that cannot be applied is not dropped")
}
