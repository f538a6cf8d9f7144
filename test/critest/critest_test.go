// Package critest runs upstream critest, unmodified, against the server.
//
// FOCUS=regexp runs only the matching specs, one at a time, and checks no tally.
package critest

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/test/testbed"
)

const nriSocket = "/run/nri/nri.sock"

func TestMain(m *testing.M) { testbed.Main(m) }

func TestCritest(t *testing.T) {
	n := testbed.Use(t)
	flags := []string{"-runtime-endpoint=unix://" + n.Socket, "-image-endpoint=unix://" + n.Socket}
	// On the host it is the unit that is tested, which has the socket in its configuration.
	if !testbed.IsDocker() && !testbed.IsBuiltin() && !testbed.OnHost() {
		n.Server.Reconfigure("--nri-socket=" + nriSocket)
	}
	if !testbed.IsDocker() {
		flags = append(flags, "-nri-socket="+nriSocket)
	}
	focus, skips := os.Getenv("FOCUS"), expectedSkips(n)

	var passed, passedOnThisHost, skipped, tooOld int
	for _, spec := range runCritest(t, focus, skips, flags) {
		switch spec.State {
		case "passed":
			if spec.LeafNodeType == "It" {
				passed++
			}
			if _, found := findSkip(hostDependent, spec.name()); found {
				passedOnThisHost++
			}
		case "skipped":
			skipped++
			skip, listed := findSkip(skips, spec.name())
			switch {
			case focus != "" && spec.Failure.Message == "": // out of focus
			case !listed:
				t.Errorf("skipped, but not on the list: %s\n%s", spec.name(), spec.reason())
			case skip.needs != "":
				tooOld++
				t.Logf("needs %s: %s", skip.needs, spec.name())
			}
		default:
			t.Errorf("%s: %s\n%s", spec.State, spec.name(), spec.reason())
		}
	}
	t.Logf("critest on %s, %s stack: %d passed, %d skipped", testbed.Backend(), testbed.Stack(), passed, skipped)
	if focus != "" {
		assert.Positive(t, passed, "FOCUS must select a spec that passes")
		return
	}
	assert.Equal(t, expectedPasses()-tooOld, passed-passedOnThisHost, "specs passed, apart from those that depend on the host's kernel")
}

// specReport is the part of Ginkgo's JSON report that matters here.
type specReport struct {
	ContainerHierarchyTexts []string
	LeafNodeText            string
	LeafNodeType            string
	State                   string
	Failure                 struct {
		Message  string
		Location struct {
			FileName   string
			LineNumber int
		}
	}
}

func (s specReport) name() string {
	return strings.Join(s.ContainerHierarchyTexts, " ") + " " + s.LeafNodeText
}

// valueDump matches the Go syntax that Gomega prints below an error's text.
var valueDump = regexp.MustCompile(`(?ms)^    \{$.*^    \}\n`)

func (s specReport) reason() string {
	at := s.Failure.Location
	return fmt.Sprintf("%s:%d: %s", filepath.Base(at.FileName), at.LineNumber, valueDump.ReplaceAllString(s.Failure.Message, ""))
}

func runCritest(t *testing.T, focus string, skips []skip, flags []string) []specReport {
	t.Helper()
	binary, err := exec.LookPath("critest")
	require.NoError(t, err)
	// ginkgo takes a compiled suite only under a name that ends in .test.
	dir := t.TempDir()
	suite := filepath.Join(dir, "critest.test")
	require.NoError(t, os.Symlink(binary, suite))

	args := []string{"--no-color", "--timeout=3h", "--output-dir=" + dir, "--json-report=report.json"}
	if focus != "" {
		args = append(args, "--focus="+focus, "-v", "--silence-skips")
	} else {
		// Most specs only wait, and those that need the node to themselves are marked Serial.
		args = append(args, "--procs=4")
	}
	for _, skip := range skips {
		if skip.forced {
			args = append(args, "--skip="+skip.specs)
		}
	}
	// A file, so that TESTBED_LOGS shows how far a run got that was cut short.
	log, err := os.Create("/var/log/critest.log")
	require.NoError(t, err)
	defer log.Close()
	cmd := exec.CommandContext(t.Context(), "ginkgo", append(append(args, suite, "--"), flags...)...)
	cmd.Dir, cmd.Stdout, cmd.Stderr = dir, log, log
	runErr := cmd.Run()
	output, err := os.ReadFile(log.Name())
	require.NoError(t, err)
	if focus != "" && runErr != nil {
		t.Log(string(output))
	}
	assert.NoError(t, runErr, "critest; set TESTBED_LOGS to keep its whole output")

	text, err := os.ReadFile(filepath.Join(dir, "report.json"))
	require.NoError(t, err, string(output))
	var suites []struct{ SpecReports []specReport }
	require.NoError(t, json.Unmarshal(text, &suites))
	require.Len(t, suites, 1, string(output))
	require.NotEmpty(t, suites[0].SpecReports, string(output))
	return suites[0].SpecReports
}
