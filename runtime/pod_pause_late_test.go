package runtime

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sirupsen/logrus"
	logtest "github.com/sirupsen/logrus/hooks/test"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/backend/fake"
)

// lull waits until the late pause containers that are due have begun to start.
func (r *rig) lull() {
	time.Sleep(lullAfter + lullAfter/5)
	synctest.Wait()
}

// pauseRuns reports whether the daemon runs the pod's pause container, and the server knows its process.
func (r *rig) pauseRuns(podID string) bool {
	state := r.daemon.Containers()[podID].State
	return state.Phase == backend.Running && int64(state.PID) == r.service().pods.ByID(podID).View().GetPausePid()
}

// runningPod returns a pod with one running container, and no late pause container yet.
func (r *rig) runningPod(name string, options ...podOption) (podID, id string) {
	podID = r.runPod(name, options...)
	return podID, r.run(podID, "app", sleeper)
}

// warnings collects what the server logs as a warning or worse. It is for tests that are not parallel.
func warnings(t *testing.T) *logtest.Hook {
	logger, hook := logrus.StandardLogger(), &logtest.Hook{}
	level, hooks, out := logger.GetLevel(), logger.ReplaceHooks(logrus.LevelHooks{}), logger.Out
	logger.AddHook(hook)
	logger.SetLevel(logrus.WarnLevel)
	logger.SetOutput(t.Output())
	t.Cleanup(func() {
		logger.SetLevel(level)
		logger.SetOutput(out)
		logger.ReplaceHooks(hooks)
	})
	return hook
}

func TestAPodGetsAPauseContainerOnceItRuns(t *testing.T) {
	on(t, fake.Containerd, func(t *testing.T, r *rig) {
		idle := r.runPod("idle")
		plain, _ := r.runningPod("plain")
		onNode, _ := r.runningPod("on the node's network", hostNetwork)
		assert.Len(t, r.daemon.Containers(), 2)
		r.lull()
		assert.True(t, r.pauseRuns(plain))
		assert.True(t, r.pauseRuns(onNode))
		assert.NotContains(t, r.daemon.Containers()[plain].Labels, backend.LabelContainerName)
		r.settle()
		assert.NotContains(t, r.daemon.Containers(), idle)
		r.audit()
	})
}

func TestAPodThatRanWithoutAPauseContainerGetsOneOnceThatIsOfUse(t *testing.T) {
	for name, setUseless := range map[string]func(*rig, bool){
		"the setting is minimal": func(r *rig, useless bool) { r.options.LatePause = !useless },
		"the plugin is on":       func(r *rig, useless bool) { r.daemon.SetPluginOn(useless) },
	} {
		t.Run(name, func(t *testing.T) {
			on(t, fake.Containerd, func(t *testing.T, r *rig) {
				setUseless(r, true)
				r.restart()
				podID, _ := r.runningPod("pod")
				r.settle()
				assert.Len(t, r.daemon.Containers(), 1)
				setUseless(r, false)
				r.restart()
				r.lull()
				assert.True(t, r.pauseRuns(podID))
			})
		})
	}
}

func TestLatePauseContainersWaitForABurstOfStartsButNotForEver(t *testing.T) {
	on(t, fake.Containerd, func(t *testing.T, r *rig) {
		first, _ := r.runningPod("first")
		r.delaying(5*time.Second, "CNIAdd")
		for began := time.Now(); time.Since(began) < lullPatience-5*time.Second; {
			r.runningPod(fmt.Sprint(time.Now()))
			require.NotContains(t, r.daemon.Containers(), first)
		}
		r.runningPod("next")
		r.runningPod("last")
		assert.True(t, r.pauseRuns(first))

		var creating, created atomic.Int64
		r.onSteps(func(this step, do func() error) error {
			if this.call == "CreatePause" {
				assert.EqualValues(t, 1, creating.Add(1), "they start one at a time")
				time.Sleep(time.Second)
				creating.Add(-1)
				created.Add(1)
			}
			return do()
		})
		r.settle()
		assert.Greater(t, created.Load(), int64(5))
	})
}

func TestAStuckLatePauseContainerHoldsUpNothing(t *testing.T) {
	for _, stuckAt := range []string{"Pull", "CreatePause", "StartTask"} {
		t.Run(stuckAt, func(t *testing.T) {
			on(t, fake.Containerd, func(t *testing.T, r *rig) {
				podID, id := r.runningPod("pod")
				r.delaying(time.Hour, stuckAt)
				r.lull()
				r.intercept(nil)

				began := time.Now()
				go r.service().pods.Check(r.service().pods.ByID(podID)) // A writer wants the pod's lock.
				synctest.Wait()
				second := r.run(podID, "second", sleeper)
				_, err := r.tryExec(t.Context(), id, "echo up", 0)
				require.NoError(t, err)
				require.NoError(t, r.tryStop(t.Context(), second, 10))
				require.NoError(t, r.tryRemove(t.Context(), second))
				assert.Zero(t, time.Since(began))
				require.False(t, r.pauseRuns(podID))

				require.NoError(t, r.tryStopPod(t.Context(), podID))
				assert.LessOrEqual(t, time.Since(began), interruptAfter+abortRounds*abortEvery)
				r.audit()
			})
		})
	}
}

func TestAHungLatePauseContainerIsInterruptedAndLetsOthersGoFirst(t *testing.T) {
	on(t, fake.Containerd, func(t *testing.T, r *rig) {
		hung, _ := r.runningPod("hung")
		r.daemon.HangStarts(true)
		r.lull()
		r.daemon.HangStarts(false)
		other, _ := r.runningPod("other")
		time.Sleep(turnLimit)
		assert.True(t, r.pauseRuns(other))
		time.Sleep(latePauseLimit - turnLimit)
		assert.NotContains(t, r.daemon.Containers(), hung)
		r.settle()
		assert.True(t, r.pauseRuns(hung))
	})
}

func TestARemovalAtAnyMomentOfALatePauseContainersStartLeavesNothing(t *testing.T) {
	const stepTakes = 20 * time.Millisecond
	for after := time.Duration(0); after < 12*stepTakes; after += stepTakes / 2 {
		on(t, fake.Containerd, func(t *testing.T, r *rig) {
			podID, _ := r.runningPod("pod")
			r.delaying(stepTakes, "Image", "Pull", "SavePod", "CreatePause", "StartTask", "Inspect")
			time.Sleep(lullAfter + after)
			require.NoError(t, r.tryRemovePod(t.Context(), podID))
			assert.Empty(t, r.daemon.Containers())
			time.Sleep(time.Second)
			r.audit()
		})
	}
}

func TestAPauseContainerThatIsCreatedAfterItsPodsStopIsRemoved(t *testing.T) {
	on(t, fake.Containerd, func(t *testing.T, r *rig) {
		podID, _ := r.runningPod("pod")
		var land func() error
		r.onSteps(func(this step, do func() error) error {
			if this.call == "CreatePause" {
				land = do
				return context.DeadlineExceeded
			}
			return do()
		})
		r.lull()
		require.NoError(t, r.tryStopPod(t.Context(), podID))
		require.NoError(t, land())
		r.settle()
		r.audit()
	})
}

func TestALatePauseContainerThatKeepsFailingIsLoggedOnceAndTriedSeldom(t *testing.T) {
	for name, fail := range map[string]struct {
		call   string
		strike func(r *rig, podID string, do func() error) error
	}{
		"offline":      {"Pull", func(*rig, string, func() error) error { return errors.New("no route to host") }},
		"cannot start": {"StartTask", func(*rig, string, func() error) error { return errInjected }},
		"killed": {"StartTask", func(r *rig, podID string, do func() error) error {
			time.AfterFunc(time.Second, func() { r.daemon.Exit(podID, backend.KilledCode) })
			return do()
		}},
		"killed before it is recorded": {"StartTask", func(r *rig, podID string, do func() error) error {
			defer r.daemon.Exit(podID, backend.KilledCode)
			return do()
		}},
	} {
		t.Run(name, func(t *testing.T) {
			logged := warnings(t)
			on(t, fake.Containerd, func(t *testing.T, r *rig) {
				podID, id := r.runningPod("pod")
				var tries atomic.Int64
				r.onSteps(func(this step, do func() error) error {
					if this.call != fail.call {
						return do()
					}
					tries.Add(1)
					return fail.strike(r, podID, do)
				})
				time.Sleep(30 * time.Minute)
				assert.InDelta(t, 10, tries.Load(), 2)
				assert.Len(t, logged.AllEntries(), 1)
				assert.Equal(t, ready, r.podStatus(podID).GetState())
				assert.Equal(t, running, r.status(id).GetState())

				r.intercept(nil)
				time.Sleep(longestPauseRetry)
				r.settle()
				assert.True(t, r.pauseRuns(podID))
				r.audit()
			})
		})
	}
}

func TestAPodDependsOnItsLatePauseContainerOnceAContainerJoinsIt(t *testing.T) {
	on(t, fake.Containerd, func(t *testing.T, r *rig) {
		podID, _ := r.runningPod("pod")
		r.lull()
		pid := r.daemon.Containers()[podID].State.PID
		r.run(podID, "sharing", sleeper, joinPodPID)
		assert.Equal(t, pid, r.daemon.Containers()[podID].State.PID)
		r.restart()
		r.daemon.Exit(podID, backend.KilledCode)
		synctest.Wait()
		assert.Equal(t, notReady, r.podStatus(podID).GetState())
	})
}

func TestAContainerDoesNotJoinALatePauseContainerThatHasDiedUnseen(t *testing.T) {
	on(t, fake.Containerd, func(t *testing.T, r *rig) {
		podID, _ := r.runningPod("pod")
		r.lull()
		r.daemon.DropEvents(true)
		r.daemon.Exit(podID, backend.KilledCode)
		r.run(podID, "sharing", sleeper, joinPodPID)
		r.daemon.DropEvents(false)
		r.settle()
		assert.True(t, r.pauseRuns(podID))
		assert.Equal(t, ready, r.podStatus(podID).GetState())
	})
}
