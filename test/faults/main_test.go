// Package faults checks the promises of docs/reliability.md from outside, against real daemons.
//
// Every test ends with an audit for leaks. The environment makes the two long runs longer:
//
//	FAULTS_KILLS       how often TestChaos kills the server or the daemon
//	FAULTS_FREEZES     how often it freezes either, the shims or runc
//	FAULTS_SEED        its seed
//	FAULTS_LIFECYCLES  how many pods TestResourcesStayFlat runs
package faults

import (
	"fmt"
	"os"
	"strconv"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/test/inventory"
	"github.com/criserver/criserver/test/testbed"
)

const metricsAddress = "127.0.0.1:9344"

func TestMain(m *testing.M) {
	if os.Getenv("CNI_COMMAND") != "" {
		// Under the race detector os.Exit first sleeps a second, which would make every plugin slow.
		syscall.Exit(runWrappedPlugin())
	}
	if testbed.OnHost() {
		fmt.Fprintln(os.Stderr, "the fault suite wipes /run, so it needs a throw-away node: unset TESTBED")
		os.Exit(1)
	}
	testbed.Main(m, testbed.NeedsBothStacks(), testbed.ServerFlags("--metrics-bind-addr="+metricsAddress))
}

// node is a test's handle on the node.
type node struct {
	*testbed.Node
	t *testing.T
}

// use returns the node, and audits it after the test's other clean-ups.
func use(t *testing.T, excused ...string) node {
	t.Helper()
	n := node{testbed.Use(t), t}
	n.Pull(testbed.BusyboxImage)
	n.Pull(testbed.PauseImage)
	t.Cleanup(n.auditFromHere(excused...))
	return n
}

func (n node) auditFromHere(excused ...string) func() {
	return inventory.Audit(n.t, n.Node, excused...)
}

func setting(t *testing.T, name string, usual int) int {
	t.Helper()
	text := os.Getenv(name)
	if text == "" {
		return usual
	}
	value, err := strconv.Atoi(text)
	require.NoError(t, err, name)
	return value
}
