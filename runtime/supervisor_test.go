package runtime

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/internal/errclass"
)

func TestNothingIsListedUntilTheDaemonHasAnswered(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		id := r.run(r.runPod("pod"), "app", sleeper)
		r.crash()
		r.daemon.SetDown(true)
		synctest.Wait()
		r.launch()
		time.Sleep(time.Minute)

		_, err := r.tryListContainers(t.Context())
		require.ErrorIs(t, err, errclass.Unavailable, "kubelet would take an empty list for dead containers")
		version, err := r.service().Version(t.Context(), nil)
		require.NoError(t, err)
		assert.Equal(t, "1.0.0", version.GetRuntimeVersion())
		_, err = r.service().RuntimeConfig(t.Context(), nil)
		require.NoError(t, err)

		r.daemon.SetDown(false)
		r.awaitReady()
		assert.Equal(t, running, r.status(id).GetState())
	})
}

func TestAnExitWhileTheDaemonIsDownIsReportedAfterwards(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		id := r.run(r.runPod("pod"), "app", "sleep 5; exit 3")
		r.daemon.SetDown(true)
		time.Sleep(time.Minute)
		require.ErrorIs(t, r.tryStop(t.Context(), id, 0), errclass.Unavailable)
		r.daemon.SetDown(false)
		r.awaitReady()
		r.assertExit(id, 3, "Error")
	})
}

func TestAFrozenDaemonTurnsNewCallsAwayAndEndsNoneUnderWay(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		id, started := r.create(r.runPod("pod"), "app", sleeper), make(chan error, 1)
		r.daemon.SetFrozen(true)
		go func() { started <- r.tryStart(t.Context(), id) }()
		time.Sleep(time.Hour)
		_, err := r.tryListPods(t.Context())
		require.ErrorIs(t, err, errclass.Unavailable)

		r.daemon.SetFrozen(false)
		require.NoError(t, <-started)
		r.awaitReady()
		assert.Equal(t, running, r.status(id).GetState())
	})
}

func TestTheNodeIsNotReadyBesideAnotherServersPods(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		r.daemon.SetOtherPods("k8s_web")
		r.settle()
		require.ErrorContains(t, r.service().Ready(), "k8s_web")
		r.options.AllowOtherCRI = true
		r.restart()
	})
}
