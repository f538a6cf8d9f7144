package cgroup

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestApplyExcusesOnlyAMissingReservationFile(t *testing.T) {
	dir := t.TempDir()
	group, limit := Group{dirs: map[string]string{unifiedKey: dir}}, filepath.Join(dir, "hugetlb.2MB.max")
	settings := Settings{"hugetlb.2MB.max": "4096", "hugetlb.2MB.rsvd.max": "4096"}
	require.ErrorIs(t, group.Apply(settings), os.ErrNotExist)

	require.NoError(t, os.WriteFile(limit, nil, 0o600))
	require.NoError(t, group.Apply(settings))
	written, err := os.ReadFile(limit)
	require.NoError(t, err)
	assert.Equal(t, "4096", string(written))
}

func TestSettingsCannotLeaveTheCgroup(t *testing.T) {
	parent := t.TempDir()
	group := Group{dirs: map[string]string{unifiedKey: filepath.Join(parent, "child")}}
	require.NoError(t, os.Mkdir(group.Dir(""), 0o700))
	require.NoError(t, os.WriteFile(filepath.Join(parent, "memory.max"), nil, 0o600))
	for _, key := range []string{"../memory.max", "memory.max/..", "..", "memory"} {
		assert.Error(t, group.Apply(Settings{key: "1"}), key)
	}
}
