// Package testbed runs tests on a throw-away node with real daemons, a registry and criserver.
//
// A suite calls [Main] from TestMain, and each test starts with [Use]. The environment chooses the node:
//
//	BACKEND       docker or containerd; both in turn when unset
//	STACK         debian (the distribution's daemons, the default) or latest
//	RACE          1 or "server" builds the server with the race detector
//	SECOND_STACK  1 skips the tests that call [SameOnEveryStack]
//	CRISERVER     a server binary to use, or "builtin" for containerd's own CRI plugin
//	TESTBED       "host" uses this machine's systemd units and no namespaces
//	TESTBED_LOGS  a directory that receives the node's logs
package testbed

import (
	"fmt"
	"os"
	"testing"
)

// The values of BACKEND and STACK.
const (
	Docker     = "docker"
	Containerd = "containerd"
	Debian     = "debian"
	Latest     = "latest"
)

// The test binary runs itself once for each stage: outside the node, then joining its cgroups,
// as its init, and at last as the tests.
const (
	stageVariable = "TESTBED_STAGE"
	stageJoin     = "join"
	stageInit     = "init"
	stageRun      = "run"
)

// Option adjusts the node of a whole suite.
type Option func(*suite)

type suite struct {
	tools           []string
	bothStacks      bool
	serverFlags     []string
	twoNodes        bool
	defaultSettings bool
}

// Needs puts further tools of test/tools/install on the node's PATH.
func Needs(tools ...string) Option {
	return func(s *suite) { s.tools = append(s.tools, tools...) }
}

// NeedsBothStacks installs the latest daemons whatever STACK says, for [DaemonConfig.Stack].
func NeedsBothStacks() Option {
	return func(s *suite) { s.bothStacks = true }
}

// ServerFlags adds flags to the node's server.
func ServerFlags(flags ...string) Option {
	return func(s *suite) { s.serverFlags = append(s.serverFlags, flags...) }
}

// Main runs the tests on a node for each chosen backend, and exits.
func Main(m *testing.M, options ...Option) {
	os.Exit(Run(m.Run, options...))
}

// Run is [Main] for any program. It calls body on the node, in a new process of the same binary,
// and returns the exit code.
func Run(body func() int, options ...Option) int {
	var s suite
	for _, option := range options {
		option(&s)
	}
	var (
		code int
		err  error
	)
	switch os.Getenv(stageVariable) {
	case stageJoin:
		err = joinCgroups()
	case stageInit:
		code, err = s.runInit()
	case stageRun:
		code, err = s.runOnNode(body)
	default:
		code, err = s.launchNodes()
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "testbed:", err)
		return 1
	}
	return code
}

// Backend is the node's backend, [Docker] or [Containerd].
func Backend() string { return os.Getenv("BACKEND") }

// Stack is the node's set of daemons, [Debian] or [Latest].
func Stack() string {
	if stack := os.Getenv("STACK"); stack != "" {
		return stack
	}
	return Debian
}

// IsDocker reports whether the backend is Docker.
func IsDocker() bool { return Backend() == Docker }

// OnlyOn skips the test on the other backend, and says why. It is for a test whose subject does not exist
// there. Where a backend refuses a request, assert the refusal instead.
func OnlyOn(t testing.TB, backend, reason string) {
	t.Helper()
	if Backend() != backend {
		t.Skipf("only on %s: %s", backend, reason)
	}
}

// SameOnEveryStack marks a test whose subject does not depend on the daemons' versions. A run with
// SECOND_STACK=1 skips it, and leaves it to the run on the other stack.
func SameOnEveryStack(t testing.TB) {
	t.Helper()
	if os.Getenv("SECOND_STACK") == "1" {
		t.Skip("SECOND_STACK=1, and the test does not depend on the daemons' versions")
	}
}

// IsLatest reports whether the daemons are the pinned latest ones.
func IsLatest() bool { return Stack() == Latest }

// OnHost reports whether the node is this machine itself (TESTBED=host).
func OnHost() bool { return os.Getenv("TESTBED") == "host" }

// IsBuiltin reports whether containerd's own CRI plugin stands in for the server (CRISERVER=builtin).
func IsBuiltin() bool { return os.Getenv("CRISERVER") == "builtin" }
