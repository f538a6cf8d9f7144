package containerd

import (
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/containerd/containerd/v2/core/mount"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestVolatileLayersCanBeSwitchedOff(t *testing.T) {
	for _, off := range []bool{false, true} {
		work := t.TempDir()
		mark := filepath.Join(work, "work", "incompat")
		require.NoError(t, os.MkdirAll(mark, 0o700))
		b := &Backend{options: Options{SyncLayers: off}}
		mounts := b.withoutSync([]mount.Mount{{Type: "overlay", Options: []string{"workdir=" + work}}})
		assert.Equal(t, !off, slices.Contains(mounts[0].Options, "volatile"))
		assert.NoDirExists(t, mark, "a start that failed before the switch has left it")
	}
}
