package containerd

import (
	"testing"

	runcoptions "github.com/containerd/containerd/api/types/runc/options"
	runtimeoptions "github.com/containerd/containerd/api/types/runtimeoptions/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	"github.com/criserver/criserver/internal/backend"
)

func TestShimOptionsAreThePlugins(t *testing.T) {
	const other, inline = "io.containerd.runsc.v1", "TypeUrl = 'a'\n\n[runsc_config]\ndebug = 'true'\n"
	for runtime, want := range map[backend.HandlerRuntime]proto.Message{
		{Type: other}: nil,
		{Type: other, Options: "ConfigPath = '/a'\n"}: &runtimeoptions.Options{ConfigPath: "/a"},
		{Type: other, Options: inline}:                &runtimeoptions.Options{TypeUrl: "a", ConfigBody: []byte(inline)},
		{Type: runcShim, Binary: "crun", Options: "CriuPath = ''\nIoUid = 7\nSystemdCgroup = false\n"}: &runcoptions.Options{
			BinaryName: "crun", IoUid: 7, SystemdCgroup: true,
		},
	} {
		got, err := shimOptions(runtime, &backend.Pod{CgroupDriver: backend.Systemd})
		require.NoError(t, err)
		assert.True(t, proto.Equal(want, got), "%+v gives %v", runtime, got)
	}
}
