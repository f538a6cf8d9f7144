package docker

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/internal/backend"
)

// The text is stored state of format 1, which every later release must read.
func TestFormat1RecordOpensWhole(t *testing.T) {
	ref := backend.Ref{Dir: t.TempDir()}
	const stored = `{"dataRoot":"/var/lib/docker","cgroupParent":"pod.slice","systemd":true,"cgroupFiles":{"memory.high":"4096"}}`
	require.NoError(t, os.WriteFile(filepath.Join(ref.Dir, "docker.json"), []byte(stored), 0o600))
	assert.Equal(t, containerInfo{
		DataRoot: "/var/lib/docker", CgroupParent: "pod.slice", Systemd: true, CgroupFiles: map[string]string{"memory.high": "4096"},
	}, loadInfo(ref))
}
