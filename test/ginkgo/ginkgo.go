// Package ginkgo runs a compiled Ginkgo suite on the testbed's node, and reads its report.
package ginkgo

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// Spec is the part of Ginkgo's JSON report that matters here. A suite's set-up and clean-up have one too.
type Spec struct {
	ContainerHierarchyTexts []string
	LeafNodeText            string
	LeafNodeType            string
	State                   string
	// Failure also says why a spec skipped itself. It is empty for a spec that was not selected.
	Failure struct {
		Message  string
		Location struct {
			FileName   string
			LineNumber int
		}
	}
}

// Name is the text that --focus and --skip match.
func (s Spec) Name() string {
	return strings.Join(s.ContainerHierarchyTexts, " ") + " " + s.LeafNodeText
}

// valueDump matches the Go syntax that Gomega prints below an error's text.
var valueDump = regexp.MustCompile(`(?ms)^    \{$.*^    \}\n`)

// Reason says where and why the spec failed or skipped itself.
func (s Spec) Reason() string {
	at := s.Failure.Location
	return fmt.Sprintf("%s:%d: %s", filepath.Base(at.FileName), at.LineNumber, valueDump.ReplaceAllString(s.Failure.Message, ""))
}

// Suite says how to run a suite.
type Suite struct {
	// Program is looked up on PATH, and is given Flags.
	Program string
	Flags   []string
	// GinkgoFlags select the specs, and say how many run at once.
	GinkgoFlags []string
	// Focus narrows the selection. A focused run that fails prints its whole output.
	Focus string
}

// Run runs the suite, fails the test if the suite fails, and returns every spec, selected or not.
func (s Suite) Run(t *testing.T) []Spec {
	t.Helper()
	binary, err := exec.LookPath(s.Program)
	require.NoError(t, err)
	// ginkgo takes a compiled suite only under a name that ends in .test.
	dir, name := t.TempDir(), strings.TrimSuffix(s.Program, ".test")
	suite := filepath.Join(dir, name+".test")
	require.NoError(t, os.Symlink(binary, suite))

	args := []string{"--no-color", "--timeout=3h", "--output-dir=" + dir, "--json-report=report.json"}
	if s.Focus != "" {
		args = append(args, "--focus="+s.Focus, "-v", "--silence-skips")
	}
	// A file, so that TESTBED_LOGS shows how far a run got that was cut short.
	log, err := os.Create("/var/log/" + name + ".log")
	require.NoError(t, err)
	defer log.Close()
	cmd := exec.CommandContext(t.Context(), "ginkgo", slices.Concat(args, s.GinkgoFlags, []string{suite, "--"}, s.Flags)...)
	cmd.Dir, cmd.Stdout, cmd.Stderr = dir, log, log
	runErr := cmd.Run()
	output, err := os.ReadFile(log.Name())
	require.NoError(t, err)
	if s.Focus != "" && runErr != nil {
		t.Log(string(output))
	}
	assert.NoError(t, runErr, "%s; set TESTBED_LOGS to keep its whole output", s.Program)

	text, err := os.ReadFile(filepath.Join(dir, "report.json"))
	require.NoError(t, err, string(output))
	var suites []struct{ SpecReports []Spec }
	require.NoError(t, json.Unmarshal(text, &suites))
	require.Len(t, suites, 1, string(output))
	require.NotEmpty(t, suites[0].SpecReports, string(output))
	return suites[0].SpecReports
}
