package runtime

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/backend/fake"
	"github.com/criserver/criserver/internal/errclass"
)

// asDefault configures one handler, and makes it the default.
func asDefault(name string, runtime backend.HandlerRuntime, settings backend.HandlerSettings) backend.Handlers {
	return backend.Handlers{Default: name, Entries: map[string]backend.HandlerEntry{name: {Runtime: runtime, Settings: settings}}}
}

func (r *rig) setHandlers(handlers backend.Handlers) {
	r.t.Helper()
	require.NoError(r.t, r.service().SetHandlers(r.t.Context(), handlers))
}

// nextHandler returns the handler under which a new container of a pod is created.
func (r *rig) nextHandler(podID, name string) backend.Handler {
	r.t.Helper()
	id := r.run(podID, name, sleeper)
	return r.daemon.Containers()[id].Handler
}

func (r *rig) listedHandlers() (names []string) {
	r.t.Helper()
	status, err := call(r.t.Context(), r, (*Service).Status, &runtimeapi.StatusRequest{})
	require.NoError(r.t, err)
	for _, handler := range status.GetRuntimeHandlers() {
		names = append(names, handler.GetName())
	}
	return names
}

func TestAPodKeepsItsRuntimeAndTakesNewSettings(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		machine := backend.HandlerRuntime{Type: fake.SandboxedHandler, Shim: "/opt/shim", Options: "ConfigPath = '/a'\n", Snapshotter: "blocks"}
		r.setHandlers(asDefault("kata", machine, backend.HandlerSettings{}))
		assert.Contains(t, r.listedHandlers(), "kata")
		pod := r.runPod("web")

		settings := backend.HandlerSettings{NoHostDevices: true}
		r.setHandlers(asDefault("kata", backend.HandlerRuntime{Binary: "crun"}, settings))
		want := backend.Handler{Name: "kata", Resolved: "kata", Runtime: machine, Settings: settings, Sandboxed: true}
		assert.Equal(t, want, r.nextHandler(pod, "after a change"))
		assert.Equal(t, "crun", r.nextHandler(r.runPod("new"), "a").Runtime.Binary)

		r.restart() // with no handler configured
		want.Settings = backend.HandlerSettings{}
		assert.Equal(t, want, r.nextHandler(pod, "after a removal"))
	})
}

func TestAPodWhoseHandlersSettingsAreGoneGetsNoNewContainer(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		for _, name := range []string{"guarded", ""} {
			guarded := asDefault(name, backend.HandlerRuntime{}, backend.HandlerSettings{NoHostDevices: true})
			r.setHandlers(guarded)
			pod := r.runPod("web" + name)
			first := r.run(pod, "first", sleeper)

			r.setHandlers(backend.Handlers{})
			_, err := r.tryCreate(t.Context(), pod, "second", sleeper)
			require.ErrorIs(t, err, errclass.WrongState)
			require.ErrorContains(t, err, `handler "`+name+`" is no longer configured`)
			r.settle()
			assert.Equal(t, running, r.status(first).GetState())

			r.setHandlers(guarded)
			assert.True(t, r.nextHandler(pod, "second").Settings.NoHostDevices)
		}
		r.setHandlers(backend.Handlers{}) // The rig then stops and removes both pods.
	})
}

func TestHandlersWithoutADefaultChangeNothing(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		before := r.listedHandlers()
		require.Error(t, r.service().SetHandlers(t.Context(), backend.Handlers{Default: "absent", Entries: map[string]backend.HandlerEntry{"new": {}}}))
		assert.Equal(t, before, r.listedHandlers())

		r.daemon.SetDown(true)
		r.settle()
		r.daemon.SetDown(false)
		r.awaitReady()
		assert.Equal(t, before, r.listedHandlers(), "the next connection has the former handlers")
	})
}

func TestHandlersAreTakenWhileTheDaemonIsAway(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		r.daemon.SetDown(true)
		r.setHandlers(asDefault("nvidia", backend.HandlerRuntime{Binary: "nvidia-container-runtime"}, backend.HandlerSettings{}))
		r.settle()
		r.daemon.SetDown(false)
		r.awaitReady()
		assert.Equal(t, "nvidia", r.nextHandler(r.runPod("web"), "a").Name)
	})
}
