// Package upgrade checks that this tree's server can take the place of the last release's, which
// test/tools/install builds from the repository's history.
package upgrade

import (
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/test/testbed"
)

// The two programs, which are on the node's PATH.
const (
	release = "criserver-release"
	current = "criserver"
)

const metricsAddress = "127.0.0.1:9344"

func TestMain(m *testing.M) {
	testbed.Main(m, testbed.Needs("release"), testbed.ServerFlags("--metrics-bind-addr="+metricsAddress))
}

// matches returns the first group of each match, once each.
func matches(pattern, text string) []string {
	var found []string
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		found = append(found, match[1])
	}
	slices.Sort(found)
	return slices.Compact(found)
}

// releaseSources returns the Go code of a package of the release. It suggests names that the
// program does not list, and the program then says which of them it knows.
func releaseSources(t *testing.T, n *testbed.Node, dir string) string {
	t.Helper()
	program, err := exec.LookPath(release)
	require.NoError(t, err)
	files, err := filepath.Glob(filepath.Join(filepath.Dir(program), "../src", dir, "*.go"))
	require.NoError(t, err)
	require.NotEmpty(t, files)
	return n.MustRun("cat", files...)
}
