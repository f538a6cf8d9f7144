package containerd

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestCgroupPath(t *testing.T) {
	resolved, scope := cgroupPath("kubepods-pod1.slice:cri-containerd:abc")
	assert.Equal(t, "/kubepods.slice/kubepods-pod1.slice/cri-containerd-abc.scope", resolved)
	assert.True(t, scope)
	resolved, scope = cgroupPath("/a:b:c/abc")
	assert.Equal(t, "/a:b:c/abc", resolved)
	assert.False(t, scope)
}

func TestKillsOfARemovedScopeAreBlamedOnce(t *testing.T) {
	slice := t.TempDir()
	count := func(dir string, kills int) {
		require.NoError(t, os.MkdirAll(filepath.Join(slice, dir), 0o700))
		require.NoError(t, os.WriteFile(filepath.Join(slice, dir, "memory.events"), fmt.Appendf(nil, "oom 99\noom_kill %d\noom_group_kill 99\n", kills), 0o600))
	}
	count(".", 2)
	atStart := orphanedKills(slice)
	assert.False(t, claimOrphanedKills(slice, atStart, true), "kills from before the start")

	count(".", 5)
	count("sibling.scope", 3)
	assert.False(t, claimOrphanedKills(slice, atStart, true), "kills in a running sibling")

	claimKills(slice, atStart, 3)
	require.NoError(t, os.RemoveAll(filepath.Join(slice, "sibling.scope")))
	assert.False(t, claimOrphanedKills(slice, atStart, true), "kills that an ended sibling has claimed")

	count(".", 6)
	assert.True(t, claimOrphanedKills(slice, atStart, true))
	assert.False(t, claimOrphanedKills(slice, atStart, true), "a plain SIGKILL after a sibling's OOM")

	count(".", 7)
	assert.False(t, claimOrphanedKills(slice, atStart, false), "a container that outlived its child's OOM")
	assert.False(t, claimOrphanedKills(slice, atStart, true), "a plain SIGKILL after that")
}
