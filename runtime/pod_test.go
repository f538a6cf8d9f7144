package runtime

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/internal/backend/fake"
	"github.com/criserver/criserver/internal/errclass"
)

func TestAPodStartsWithAPauseContainerOnlyWhereItNeedsOne(t *testing.T) {
	on(t, fake.Containerd, func(t *testing.T, r *rig) {
		podID := r.runPod("plain")
		r.run(podID, "alone", sleeper)
		assert.Len(t, r.daemon.Containers(), 1)
		r.run(podID, "first", sleeper, joinPodPID)
		r.run(podID, "second", sleeper, joinPodPID)
		assert.Len(t, r.daemon.Containers(), 4)
		r.runPod("shared", sharedPID)
		r.runPod("sandboxed", sandboxedHandler)
		assert.Len(t, r.daemon.Containers(), 6)
	})
	on(t, fake.Docker, func(t *testing.T, r *rig) {
		podID := r.runPod("plain")
		assert.Contains(t, r.daemon.Containers(), podID)
	})
}

func TestABrokenPodKeepsItsAddressUntilItsLastContainerEnds(t *testing.T) {
	for name, breakPod := range map[string]func(r *rig, podID string){
		"its pause container dies": func(r *rig, podID string) { r.daemon.Exit(podID, 137) },
		"its pins are unmounted":   func(r *rig, _ string) { r.node.with(func() { clear(r.node.mounts) }) },
	} {
		t.Run(name, func(t *testing.T) {
			onBoth(t, func(t *testing.T, r *rig) {
				podID := r.runPod("pod", sharedPID)
				id := r.run(podID, "app", sleeper)
				breakPod(r, podID)
				r.settle()
				assert.Equal(t, notReady, r.podStatus(podID).GetState())
				assert.NotEmpty(t, r.podStatus(podID).GetNetwork().GetIp())
				assert.Equal(t, running, r.status(id).GetState(), "ending it is kubelet's decision")
				_, err := r.tryCreate(t.Context(), podID, "new", sleeper)
				require.ErrorIs(t, err, errclass.WrongState)
				r.auditRecords()

				r.daemon.Exit(id, 0)
				synctest.Wait()
				r.node.with(func() { assert.Empty(t, r.node.leases) })
				r.audit()
			})
		})
	}
}

func TestATimedOutCreateIsJoinedByItsRetryOrElseUndone(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		timeOut := func(name string) {
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			_, err := r.tryRunPod(ctx, name)
			require.ErrorContains(t, err, "waiting for CNI ADD")
		}
		r.delaying(5*time.Second, "CNIAdd")
		timeOut("retried")
		timeOut("forgotten")
		time.Sleep(10 * time.Second)
		assert.Empty(t, r.pods(), "no caller has either ID")

		began := time.Now()
		id := r.runPod("retried")
		assert.Zero(t, time.Since(began), "it was not built again")
		_, err := r.tryRunPod(t.Context(), "retried")
		require.ErrorIs(t, err, errclass.Exists)
		r.settle()
		require.Len(t, r.pods(), 1)
		assert.Equal(t, id, r.pods()[0].GetId())
		r.audit()
	})
}

// podWithTimedOutCreate returns a pod in which the create of "app" goes on, though its caller has timed out.
func podWithTimedOutCreate(t *testing.T, r *rig) (podID string) {
	podID = r.runPod("pod")
	r.delaying(time.Second, "Create")
	ctx, cancel := context.WithTimeout(t.Context(), 500*time.Millisecond)
	defer cancel()
	_, err := r.tryCreate(ctx, podID, "app", sleeper)
	require.ErrorIs(t, err, context.DeadlineExceeded)
	return podID
}

func TestAContainerIsNotCommittedInAPodThatStoppedMeanwhile(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		podID := podWithTimedOutCreate(t, r)
		require.NoError(t, r.tryStopPod(t.Context(), podID))
		r.settle()
		assert.Empty(t, r.containers())
		r.audit()
	})
}

func TestAUsedPodIsNotHandedToARepeatAfterARestart(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		unused, used := r.runPod("unused"), r.runPod("used")
		r.create(used, "app", sleeper)
		r.restart()
		assert.Equal(t, unused, r.runPod("unused"), "the answer may have been lost")
		_, err := r.tryRunPod(t.Context(), "used")
		assert.ErrorIs(t, err, errclass.Exists)
	})
}

func TestAPauseContainerThatFailsToStartForAContainerIsRemoved(t *testing.T) {
	on(t, fake.Containerd, func(t *testing.T, r *rig) {
		podID := r.runPod("pod")
		r.failing(errors.New("no more processes"), "StartTask")
		_, err := r.tryCreate(t.Context(), podID, "app", sleeper, joinPodPID)
		require.ErrorContains(t, err, "start the pause container: no more processes")
		assert.Empty(t, r.daemon.Containers())
		assert.Equal(t, ready, r.podStatus(podID).GetState())
	})
}

func TestARemovalFreesTheName(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		podID := r.runPod("pod")
		id := r.create(podID, "app", sleeper)
		require.NoError(t, r.tryRemove(t.Context(), id))
		assert.NotEqual(t, id, r.create(podID, "app", sleeper))
		require.NoError(t, r.tryRemovePod(t.Context(), podID))
		assert.NotEqual(t, podID, r.runPod("pod"))
	})
}

func TestAHungInspectOfThePauseContainerDoesNotHoldUpAStop(t *testing.T) {
	for answered := range 2 {
		onBoth(t, func(t *testing.T, r *rig) {
			podID := r.runPod("pod", sharedPID)
			synctest.Wait()
			r.onSteps(func(this step, do func() error) error {
				if this.call == "Inspect" && this.nth > answered {
					time.Sleep(30 * time.Minute)
				}
				return do()
			})
			r.daemon.Exit(podID, 137)
			synctest.Wait()
			began := time.Now()
			require.NoError(t, r.tryStopPod(t.Context(), podID))
			assert.Zero(t, time.Since(began))
		})
	}
}

func TestARetryGetsItsContainerAfterTheDaemonHasRestarted(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		podID := podWithTimedOutCreate(t, r)
		for _, down := range []bool{false, true, false} {
			r.daemon.SetDown(down)
			time.Sleep(2 * time.Second)
		}
		began := time.Now()
		r.create(podID, "app", sleeper)
		assert.Zero(t, time.Since(began), "it was not built again")
	})
}
