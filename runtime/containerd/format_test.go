package containerd

import (
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// The texts are stored state of format 1, which every later release must read.
func TestFormat1FilesOpenWhole(t *testing.T) {
	c := &container{dir: t.TempDir()}
	require.NoError(t, os.WriteFile(c.path("launch.json"), []byte(`{"pid":190,"startedAt":"2026-01-02T03:04:05Z","layerDir":"/layer","terminal":true,
		"shim":{"socket":"/run/s","version":2,"outputs":{"stdout":{"pipe":{"path":"/proc/9/fd/1","target":"pipe:[7]"},"file":{"path":"/proc/9/fd/2","target":"/spool"}}}},
		"oom":{"cgroup":"/pod/id","scope":true,"orphans":3}}`), 0o600))
	require.NoError(t, os.WriteFile(c.path("exit.json"), []byte(`{"code":137,"finishedAt":"2026-01-02T03:04:05Z","oomKilled":true}`), 0o600))

	at := time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC)
	assert.Equal(t, &taskInfo{
		PID: 190, StartedAt: at, LayerDir: "/layer", Terminal: true, OOM: taskCgroup{Path: "/pod/id", HasKillsBefore: true, KillsBefore: 3},
		Shim: taskShim{Socket: "/run/s", Version: 2, Outputs: map[string]shimOutput{
			"stdout": {Pipe: descriptor{"/proc/9/fd/1", "pipe:[7]"}, File: descriptor{"/proc/9/fd/2", "/spool"}},
		}},
	}, taskFile.Load(c.dir))
	assert.Equal(t, &exit{Code: 137, FinishedAt: at, OOMKilled: true}, exitFile.Load(c.dir))
}
