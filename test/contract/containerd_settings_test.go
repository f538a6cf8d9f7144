package contract

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/test/testbed"
)

func TestTheMigrationTableHasEverySettingOfThePlugin(t *testing.T) {
	testbed.OnlyOn(t, testbed.Containerd, "the settings are those of containerd's plugin")
	n := testbed.Use(t)
	guide, err := os.ReadFile("../../docs/migration.md")
	require.NoError(t, err)
	_, table, found := strings.Cut(string(guide), "### The plugin's settings")
	require.True(t, found)

	criSection := regexp.MustCompile(`^\[plugins\.['"]io\.containerd\.(grpc\.v1\.cri|cri\.v1\.\w+)['"]`)
	inCRI, checked := false, 0
	for line := range strings.Lines(n.MustRun("containerd", "config", "default")) {
		line = strings.TrimSpace(line)
		if strings.HasPrefix(line, "[") {
			// A runtime's options belong to its shim, and are passed on as they are.
			inCRI = criSection.MatchString(line) && !strings.HasSuffix(line, ".options]")
		} else if key, _, isKey := strings.Cut(line, " = "); inCRI && isKey {
			assert.True(t, strings.Contains(table, "`"+key+"`"), "docs/migration.md lacks %s", key)
			checked++
		}
	}
	assert.Greater(t, checked, 40)
}
