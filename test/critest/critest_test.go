// Package critest runs upstream critest, unmodified, against the server.
//
// FOCUS=regexp runs only the matching specs, one at a time, and checks no tally.
package critest

import (
	"os"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/criserver/criserver/test/ginkgo"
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
			if _, found := findSkip(hostDependent, spec.Name()); found {
				passedOnThisHost++
			}
		case "skipped":
			skipped++
			skip, listed := findSkip(skips, spec.Name())
			switch {
			case focus != "" && spec.Failure.Message == "": // out of focus
			case !listed:
				t.Errorf("skipped, but not on the list: %s\n%s", spec.Name(), spec.Reason())
			case skip.needs != "":
				tooOld++
				t.Logf("needs %s: %s", skip.needs, spec.Name())
			}
		default:
			t.Errorf("%s: %s\n%s", spec.State, spec.Name(), spec.Reason())
		}
	}
	t.Logf("critest on %s, %s stack: %d passed, %d skipped", testbed.Backend(), testbed.Stack(), passed, skipped)
	if focus != "" {
		assert.Positive(t, passed, "FOCUS must select a spec that passes")
		return
	}
	assert.Equal(t, expectedPasses()-tooOld, passed-passedOnThisHost, "specs passed, apart from those that depend on the host's kernel")
}

func runCritest(t *testing.T, focus string, skips []skip, flags []string) []ginkgo.Spec {
	t.Helper()
	suite := ginkgo.Suite{Program: "critest", Flags: flags, Focus: focus}
	if focus == "" {
		// Most specs only wait, and those that need the node to themselves are marked Serial.
		suite.GinkgoFlags = []string{"--procs=4"}
	}
	for _, skip := range skips {
		if skip.forced {
			suite.GinkgoFlags = append(suite.GinkgoFlags, "--skip="+skip.specs)
		}
	}
	return suite.Run(t)
}
