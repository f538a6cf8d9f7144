package runtime

import (
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/backend/fake"
	"github.com/criserver/criserver/proto/statev1"
)

// forgetRuntime makes a pod's record that of a release which did not keep the runtime.
func (r *rig) forgetRuntime(podID string) {
	r.t.Helper()
	pods := r.service().pods
	require.NoError(r.t, pods.Intend(pods.ByID(podID), func(record *statev1.Pod) { record.Runtime = nil }))
}

func TestPodsOfTheUnnamedEntryKeepItsSettingsOnceADefaultIsNamed(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		handlers := asDefault("", backend.HandlerRuntime{}, backend.HandlerSettings{NoHostDevices: true})
		r.setHandlers(handlers)
		pod, ofEarlierRelease := r.runPod("web"), r.runPod("old")
		r.forgetRuntime(ofEarlierRelease)

		handlers.Default = backend.RuncHandler
		r.setHandlers(handlers)
		assert.True(t, r.nextHandler(pod, "a").Settings.NoHostDevices)
		assert.True(t, r.nextHandler(ofEarlierRelease, "a").Settings.NoHostDevices)
		assert.Zero(t, r.nextHandler(r.runPod("new"), "a").Settings)
	})
}

func TestAnEarlierReleasesPodStaysSandboxedWhenItsEntryIsGone(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		plain := r.runPod("plain", sharedPID)
		machine := backend.HandlerRuntime{Type: fake.SandboxedHandler}
		r.setHandlers(asDefault("", machine, backend.HandlerSettings{}))
		sandboxed := r.runPod("sandboxed")
		r.forgetRuntime(plain)
		r.forgetRuntime(sandboxed)

		r.restart() // with no handler configured
		r.setHandlers(asDefault("kata", machine, backend.HandlerSettings{}))
		synctest.Wait()
		assert.True(t, r.nextHandler(sandboxed, "a").Sandboxed)
		assert.False(t, r.nextHandler(plain, "a").Sandboxed)
	})
}
