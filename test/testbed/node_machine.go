package testbed

import (
	netrpc "net/rpc"
	"testing"

	"github.com/stretchr/testify/require"
)

// Machine is one test's handle on one of [TwoNodes]. Its methods fail that test on an error.
// Unlike those of [Node], what they do lasts until the node ends.
type Machine struct {
	// Name is its host name, and Address is where the other node reaches it.
	Name, Address string
	Backend       string

	t      testing.TB
	client *netrpc.Client
}

// Machines returns the node on which the tests run, and the second one once that is ready.
// If the test fails, it prints the end of the second node's logs too.
func (n *Node) Machines() (first, second *Machine) {
	n.t.Helper()
	require.NotNil(n.t, pair.second, "the suite needs testbed.TwoNodes")
	first = &Machine{firstNode.name, firstNode.address, Backend(), n.t, pair.first}
	second = &Machine{secondNode.name, secondNode.address, otherBackend(Backend()), n.t, pair.second}
	second.MustRun("true")
	n.t.Cleanup(func() {
		var tails string
		if n.t.Failed() {
			second.call("LogTails", struct{}{}, &tails)
			n.t.Logf("on %s:%s", second.Name, tails)
		}
	})
	return first, second
}

func (m *Machine) call(method string, request, reply any) {
	m.t.Helper()
	require.NoError(m.t, m.client.Call(machineServiceName+"."+method, request, reply), "on %s", m.Name)
}

// Run runs a program on the node, whatever its exit code. It waits for up to [MachinePatience].
func (m *Machine) Run(name string, args ...string) (result Result) {
	m.t.Helper()
	m.call("Run", append([]string{name}, args...), &result)
	return result
}

// MustRun runs a program that must succeed, and returns its output without the surrounding white space.
func (m *Machine) MustRun(name string, args ...string) string {
	m.t.Helper()
	return m.Run(name, args...).mustSucceed(m.t, name, args)
}

// Start runs a command in the background, under a name. Its log is /var/log/NAME.log.
func (m *Machine) Start(name string, command ...string) {
	m.t.Helper()
	m.call("Start", append([]string{name}, command...), &struct{}{})
}

// Stop sends SIGTERM to what was started under the name, and waits for the exit.
func (m *Machine) Stop(name string) {
	m.t.Helper()
	m.call("Stop", name, &struct{}{})
}

// Progress is how far a command has come that [Machine.Start] started.
type Progress struct {
	Output   string
	Exited   bool
	ExitCode int
}

// Progress reports on what was last started under the name.
func (m *Machine) Progress(name string) (progress Progress) {
	m.t.Helper()
	m.call("Progress", name, &progress)
	return progress
}
