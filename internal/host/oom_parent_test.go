package host

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestEachKillInADepartedCgroupIsBlamedOnce(t *testing.T) {
	attributes := map[string][]byte{}
	get, set := claims.get, claims.set
	t.Cleanup(func() { claims.get, claims.set = get, set })
	claims.get = func(dir, name string, value []byte) (int, error) { return copy(value, attributes[dir+name]), nil }
	claims.set = func(dir, name string, value []byte, _ int) error {
		attributes[dir+name] = value
		return nil
	}
	pod := t.TempDir()
	count := func(dir string, kills int) {
		require.NoError(t, os.MkdirAll(filepath.Join(pod, dir), 0o700))
		require.NoError(t, os.WriteFile(filepath.Join(pod, dir, "memory.events"), fmt.Appendf(nil, "oom 99\noom_kill %d\noom_group_kill 99\n", kills), 0o600))
	}

	count(".", 2)
	before := departedKills(pod)
	assert.False(t, claimDepartedKills(pod, before), "kills from before the start")

	count(".", 5)
	count("sibling", 3)
	assert.False(t, claimDepartedKills(pod, before), "kills in a running sibling")

	claimOwnKills(pod, before, 3)
	require.NoError(t, os.RemoveAll(filepath.Join(pod, "sibling")))
	assert.False(t, claimDepartedKills(pod, before), "kills that an ended sibling has claimed")

	count(".", 6)
	assert.True(t, claimDepartedKills(pod, before))
	assert.False(t, claimDepartedKills(pod, before), "a plain SIGKILL after a sibling's OOM")
}
