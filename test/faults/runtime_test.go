package faults

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/test/testbed"
)

// scriptedRuntimeText is runc, but first runs the file VERB.ID of its directory, for a container that has one.
const scriptedRuntimeText = `#!/bin/sh
for rule in "${0%/*}"/*.rule; do
	name=${rule##*/} && name=${name%.rule}
	case " $* " in *" ${name%.*} "*"${name#*.} "*) . "$rule" ;; esac
done
exec runc "$@"
`

// scriptedRuntime is a runtime handler whose commands a test can hold up or fail.
type scriptedRuntime struct {
	n   node
	dir string
}

// anyContainer stands for the ID of a container that does not exist yet.
const anyContainer = ""

// newScriptedRuntime also gives a server on containerd these flags.
func (n node) newScriptedRuntime(containerdFlags ...string) scriptedRuntime {
	r := scriptedRuntime{n, n.t.TempDir()}
	program := filepath.Join(r.dir, "runtime")
	require.NoError(n.t, os.WriteFile(program, []byte(scriptedRuntimeText), 0o700))
	if testbed.IsDocker() {
		n.Daemon.Reconfigure(testbed.DaemonConfig{Settings: map[string]json.RawMessage{"runtimes": fmt.Appendf(nil, `{"scripted": {"path": %q}}`, program)}})
	} else {
		n.Server.Reconfigure(append(containerdFlags, "--runtime-handlers=scripted="+program)...)
	}
	return r
}

// on is the same runtime for a subtest.
func (r scriptedRuntime) on(n node) scriptedRuntime { return scriptedRuntime{n, r.dir} }

func (r scriptedRuntime) runPod() *testbed.Pod {
	r.n.t.Helper()
	pod, err := r.n.TryRunPod(r.n.PodConfig(), "scripted")
	require.NoError(r.n.t, err)
	return pod
}

// before runs a script ahead of each such command, until lift is called or the test ends.
func (r scriptedRuntime) before(verb, id, script string) (lift func()) {
	rule := r.rule(verb, id)
	r.n.write(rule, []byte(script+"\n"))
	lift = func() { assert.NoError(r.n.t, os.RemoveAll(rule)) }
	r.n.t.Cleanup(lift)
	return lift
}

func (r scriptedRuntime) rule(verb, id string) string {
	return filepath.Join(r.dir, verb+"."+id+".rule")
}

// holdDuring makes a call in the background, and returns once the runtime's command is being held.
func (r scriptedRuntime) holdDuring(verb, id string, call func() error) (release func(), result func() error) {
	r.n.t.Helper()
	release = r.before(verb, id, `: >"$rule.held"; while [ -e "$rule" ]; do sleep 0.05; done`)
	result = inBackground(call)
	r.n.waitUntil("the runtime to be held", func() bool { return os.Remove(r.rule(verb, id)+".held") == nil })
	return release, result
}
