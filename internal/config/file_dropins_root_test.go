//go:build root

package config

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAnotherUsersDropInsAreRefused(t *testing.T) {
	tree := newConfigTree(t, map[string]string{"config.yaml": ""})
	require.NoError(t, os.Chown(filepath.Join(tree.dir, "config.d"), 1234, 1234))
	_, err := tree.Load()
	assert.ErrorContains(t, err, "config.d belongs to user 1234")
}
