package runtime

import (
	"context"
	"errors"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
)

func TestAContainersLifeIsAnnouncedOnceAndInOrder(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		subscriber := r.service().events.subscribe()
		podID := r.runPod("pod")
		id := r.run(podID, "app", "exit 0")
		r.assertExit(id, 0, "Completed")
		r.settle()
		require.NoError(t, r.tryRemovePod(t.Context(), podID))
		r.service().EndStreams()

		var heard []string
		for event := range subscriber.queue {
			heard = append(heard, map[string]string{podID: "pod ", id: "app "}[event.GetContainerId()]+strings.Split(event.GetContainerEventType().String(), "_")[1])
		}
		assert.Equal(t, []string{"pod CREATED", "pod STARTED", "app CREATED", "app STARTED", "app STOPPED", "pod STOPPED", "app DELETED", "pod DELETED"}, heard)
	})
}

func TestTheReasonOfAnExit(t *testing.T) {
	for name, test := range map[string]struct {
		oomKill, stop bool
		code          int32
		reason        string
	}{
		"success":                      {code: 0, reason: "Completed"},
		"failure":                      {code: 1, reason: "Error"},
		"a stranger's SIGKILL":         {code: 137, reason: "Error"},
		"an OOM kill":                  {oomKill: true, code: 137, reason: "OOMKilled"},
		"failure after an OOM kill":    {oomKill: true, code: 1, reason: "OOMKilled"},
		"success after an OOM kill":    {oomKill: true, code: 0, reason: "Completed"},
		"our SIGKILL after an OOM one": {oomKill: true, stop: true, code: 137, reason: "Error"},
	} {
		t.Run(name, func(t *testing.T) {
			onBoth(t, func(t *testing.T, r *rig) {
				id := r.run(r.runPod("pod"), "app", stubborn)
				if test.oomKill {
					r.node.killForMemory(id)
				}
				if test.stop {
					require.NoError(t, r.tryStop(t.Context(), id, 0))
				}
				r.daemon.Exit(id, test.code)
				synctest.Wait()
				r.assertExit(id, test.code, test.reason)
			})
		})
	}
}

func TestAFailedStartIsAnExitWithTheReason(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		id := r.create(r.runPod("pod"), "app", "", func(config *runtimeapi.ContainerConfig) { config.Command = []string{"absent"} })
		require.ErrorContains(t, r.tryStart(t.Context(), id), "executable file not found")
		r.assertExit(id, 128, "StartError")
		assert.Contains(t, r.status(id).GetMessage(), "executable file not found")
		assert.ErrorIs(t, r.tryStart(t.Context(), id), errclass.WrongState)
	})
}

func TestAnExitIsShownOnlyAfterTheLogIsDrained(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		podID := r.runPod("pod")
		r.delaying(10*time.Second, "FinishLog")
		id := r.run(podID, "slow", "exit 3")
		time.Sleep(9 * time.Second)
		assert.Equal(t, running, r.status(id).GetState())
		time.Sleep(2 * time.Second)
		r.assertExit(id, 3, "Error")

		r.delaying(time.Hour, "FinishLog")
		id = r.run(podID, "hung", "exit 4")
		time.Sleep(drainLimit + time.Second)
		r.assertExit(id, 4, "Error")
		r.crash()
		time.Sleep(drainLimit)
		var finished atomic.Bool
		r.onSteps(func(this step, do func() error) error {
			finished.CompareAndSwap(false, this.call == "FinishLog")
			return do()
		})
		r.start()
		assert.True(t, finished.Load(), "the next server finishes the log")
		r.audit()
	})
}

func TestStopSendsItsSignalOnceAndKillsAfterTheShortestGrace(t *testing.T) {
	for name, options := range map[string][]podOption{"on the host": nil, "sandboxed": {sandboxedHandler}} {
		t.Run(name, func(t *testing.T) {
			onBoth(t, func(t *testing.T, r *rig) {
				id, began := r.run(r.runPod("pod", options...), "app", stubborn), time.Now()
				var stops sync.WaitGroup
				stops.Go(func() { assert.NoError(t, r.tryStop(t.Context(), id, 600)) })
				time.Sleep(time.Second)
				stops.Go(func() { assert.NoError(t, r.tryStop(t.Context(), id, 4)) })
				stops.Wait()
				assert.Equal(t, 5*time.Second, time.Since(began))
				assert.Equal(t, []syscall.Signal{syscall.SIGTERM, syscall.SIGKILL}, r.daemon.Containers()[id].Signals)
			})
		})
	}
}

func TestLostEventsDelayButHideNothing(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		podID := r.runPod("pod")
		stopped, ending := r.run(podID, "stopped", sleeper), r.run(podID, "ending", "sleep 1; exit 3")
		r.daemon.DropEvents(true)
		began := time.Now()
		require.NoError(t, r.tryStop(t.Context(), stopped, 600))
		assert.LessOrEqual(t, time.Since(began), recheckEvery)
		r.settle()
		r.assertExit(ending, 3, "Error")
	})
}

func TestAStopInterruptsAStartThatHangs(t *testing.T) {
	for name, stop := range map[string]func(r *rig, podID, id string) error{
		"StopContainer":  func(r *rig, _, id string) error { return r.tryStop(r.t.Context(), id, 0) },
		"StopPodSandbox": func(r *rig, podID, _ string) error { return r.tryStopPod(r.t.Context(), podID) },
	} {
		for hang, begin := range map[string]func(*rig){
			"in the OCI runtime": func(r *rig) { r.daemon.HangStarts(true) },
			"in the daemon":      func(r *rig) { r.delaying(time.Hour, "StartTask") },
		} {
			t.Run(name+" "+hang, func(t *testing.T) {
				onBoth(t, func(t *testing.T, r *rig) {
					podID := r.runPod("pod")
					id, started := r.create(podID, "app", sleeper), make(chan error, 1)
					begin(r)
					go func() { started <- r.tryStart(t.Context(), id) }()
					time.Sleep(time.Minute)
					require.Empty(t, started, "no timer cuts a start short")

					began := time.Now()
					require.NoError(t, stop(r, podID, id))
					assert.LessOrEqual(t, time.Since(began), interruptAfter+abortRounds*abortEvery)
					require.ErrorIs(t, <-started, errInterrupted)
					r.assertExit(id, 128, "StartError")
				})
			})
		}
	}
}

func TestWhatOthersDoToOurContainersIsNoticed(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		podID := r.runPod("pod")
		removed, revived := r.run(podID, "removed", sleeper), r.run(podID, "revived", sleeper)
		r.daemon.Delete(removed)
		require.NoError(t, r.tryStop(t.Context(), revived, 10))
		synctest.Wait()
		r.daemon.Restart(revived)
		synctest.Wait()

		r.assertExit(removed, 255, "Unknown")
		r.assertExit(revived, 7, "Error")
		assert.Equal(t, 2, r.daemon.Containers()[revived].Runs)
		assert.NotEqual(t, backend.Running, r.daemon.Containers()[revived].State.Phase, "kubelet runs a replacement by now")
	})
}

func TestAnOOMScoreThatIsChangedBeforeTheStartIsSetAfterIt(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		id := r.create(r.runPod("pod"), "app", sleeper)
		require.NoError(t, r.tryUpdate(t.Context(), id, &runtimeapi.LinuxContainerResources{OomScoreAdj: 1000}))
		r.restart()
		require.NoError(t, r.tryStart(t.Context(), id))
		r.node.with(func() { assert.EqualValues(t, 1000, r.node.oomScores[id]) })
	})
}

func TestExecSync(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		id := r.run(r.runPod("pod"), "app", sleeper)
		response, err := r.tryExec(t.Context(), id, "echo out; echo err >&2; exit 4", 0)
		require.NoError(t, err)
		assert.EqualExportedValues(t, &runtimeapi.ExecSyncResponse{Stdout: []byte("out\n"), Stderr: []byte("err\n"), ExitCode: 4}, response)

		response, err = r.service().ExecSync(t.Context(), &runtimeapi.ExecSyncRequest{ContainerId: id, Cmd: []string{"absent"}})
		require.NoError(t, err, "kubelet would ignore a probe that ends in an error")
		assert.EqualValues(t, 127, response.GetExitCode())

		began := time.Now()
		_, err = r.tryExec(t.Context(), id, stubborn, 3)
		require.ErrorIs(t, err, errclass.Timeout)
		assert.Equal(t, 3*time.Second, time.Since(began))
		r.audit()
	})
}

func TestExecSyncReturnsWhileTheDaemonIsFrozenAndKillsLater(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		id := r.run(r.runPod("pod"), "app", sleeper)
		time.AfterFunc(time.Second, func() { r.daemon.SetFrozen(true) })
		began := time.Now()
		_, err := r.tryExec(t.Context(), id, stubborn, 2)
		require.ErrorIs(t, err, errclass.Timeout)
		assert.Equal(t, 2*time.Second+deadlinePatience, time.Since(began))
		require.Equal(t, 1, r.daemon.Containers()[id].Execs)

		r.daemon.SetFrozen(false)
		synctest.Wait()
		r.audit()
	})
}

func TestARestartThatIsTooQuickToSeeIsFollowed(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		id := r.run(r.runPod("pod"), "app", sleeper)
		r.daemon.SetFrozen(true)
		r.daemon.Exit(id, 0)
		r.daemon.Restart(id)
		r.daemon.SetFrozen(false)
		synctest.Wait()
		assert.EqualValues(t, r.daemon.Containers()[id].State.PID, r.service().containers.ByID(id).View().GetPid())
		r.auditRecords()
	})
}

func TestAProcessOnTheHostIsSignalledWithoutTheDaemon(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		id := r.run(r.runPod("pod"), "app", sleeper)
		r.restart()
		r.failing(errors.New("the daemon was asked"), "Signal")
		require.NoError(t, r.tryStop(t.Context(), id, 10))
		r.assertExit(id, 7, "Error")
	})
}

func TestAStopWaitsForAStartAtEachOfItsRequests(t *testing.T) {
	for _, request := range []string{"Cgroup", "StartTask"} {
		onBoth(t, func(t *testing.T, r *rig) {
			id := r.create(r.runPod("pod"), "app", sleeper)
			r.delaying(time.Second, request)
			go func() { assert.NoError(t, r.tryStart(t.Context(), id)) }()
			synctest.Wait()
			require.NoError(t, r.tryStop(t.Context(), id, 10))
			r.assertExit(id, 7, "Error")
		})
	}
}

func TestACancelledExecReturnsSoonAndWritesNoMore(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		id := r.run(r.runPod("pod"), "app", sleeper)
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(time.Second, func() {
			r.daemon.SetFrozen(true)
			cancel()
		})
		var stdout strings.Builder
		began := time.Now()
		_, err := r.service().Streaming().Exec(ctx, id, []string{"sh", "-c", "sleep 3; echo late"}, backend.Streams{Stdout: &stdout})
		require.ErrorIs(t, err, context.Canceled)
		assert.Equal(t, 1500*time.Millisecond, time.Since(began))
		time.Sleep(2 * time.Second)
		r.daemon.SetFrozen(false)
		synctest.Wait()
		assert.Empty(t, stdout.String())
	})
}

func TestAPanicFailsOnlyItsCallAndIsUndone(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		podID := r.runPod("pod")
		id := r.run(podID, "app", sleeper)
		r.intercept(func(_ context.Context, call string, do func() error) error {
			if err := do(); call != "Create" && call != "Exec" {
				return err
			}
			panic("a bug")
		})
		_, err := r.tryCreate(t.Context(), podID, "second", sleeper)
		require.ErrorContains(t, err, "criserver has a bug")
		_, err = r.tryExec(t.Context(), id, stubborn, 0)
		require.ErrorContains(t, err, "criserver has a bug")
		r.settle()
		r.audit()
	})
}

func TestAKillWhoseExitTheDaemonCannotConfirmFailsWithItsError(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		id, began := r.run(r.runPod("pod"), "app", stubborn), time.Now()
		r.failing(errors.New("the daemon is out of order"), "Inspect")
		require.ErrorContains(t, r.tryStop(t.Context(), id, 30), "out of order")
		assert.InDelta(t, 30+failedRechecks, time.Since(began).Seconds(), 1, "the grace period is not cut short")

		r.intercept(nil)
		require.NoError(t, r.tryStop(t.Context(), id, 0))
		r.assertExit(id, backend.KilledCode, "Error")
	})
}
