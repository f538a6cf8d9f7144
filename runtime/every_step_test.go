package runtime

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/backend/fake"
	"github.com/criserver/criserver/internal/errclass"
)

// A scenario is a call that changes something. Each is cut short at every one of its steps, in every way.
type scenario struct {
	name string
	// prepare returns the call, which kubelet repeats until it succeeds, and a check of its outcome.
	prepare func(*rig) (call func(context.Context) error, outcome func())
}

func runPodScenario(name string, options ...podOption) scenario {
	return scenario{name, func(r *rig) (func(context.Context) error, func()) {
		var id string
		return func(ctx context.Context) (err error) {
				id, err = r.tryRunPod(ctx, "pod", options...)
				return err
			}, func() {
				assert.Len(r.t, r.pods(), 1)
				assert.Equal(r.t, ready, r.podStatus(id).GetState())
			}
	}}
}

func createScenario(name string, options ...containerOption) scenario {
	return scenario{name, func(r *rig) (func(context.Context) error, func()) {
		podID, id := r.runPod("pod"), ""
		return func(ctx context.Context) (err error) {
				id, err = r.tryCreate(ctx, podID, "app", sleeper, options...)
				return err
			}, func() {
				assert.Len(r.t, r.containers(), 1)
				assert.Equal(r.t, created, r.status(id).GetState())
				assert.Equal(r.t, ready, r.podStatus(podID).GetState())
			}
	}}
}

func startScenario(name, script string, wanted runtimeapi.ContainerState) scenario {
	return scenario{name, func(r *rig) (func(context.Context) error, func()) {
		id := r.create(r.runPod("pod"), "app", script)
		var refused bool
		return func(ctx context.Context) error {
				if r.status(id).GetState() != created {
					return nil // kubelet starts only what it sees as created.
				}
				err := r.tryStart(ctx, id)
				refused = errors.Is(err, errInjected)
				return err
			}, func() {
				if status := r.status(id); !refused || status.GetReason() != "StartError" {
					assert.Equal(r.t, wanted, status.GetState())
					assert.NotZero(r.t, status.GetStartedAt())
				}
			}
	}}
}

func stopScenario(name, script string, code int32, options ...podOption) scenario {
	return scenario{name, func(r *rig) (func(context.Context) error, func()) {
		id := r.run(r.runPod("pod", options...), "app", script)
		return func(ctx context.Context) error { return r.tryStop(ctx, id, 3) }, func() { r.assertExit(id, code, "Error") }
	}}
}

// busyPod has a pause container on both daemons, and a container in each state.
func busyPod(r *rig) (podID, runningID string) {
	podID = r.runPod("pod", sharedPID)
	r.create(podID, "created", sleeper)
	r.run(podID, "exited", "exit 3")
	return podID, r.run(podID, "running", sleeper)
}

// latePauseScenario has no call: the server acts by itself.
func latePauseScenario(name string, before func(r *rig, podID string) (wait time.Duration)) scenario {
	return scenario{name, func(r *rig) (func(context.Context) error, func()) {
		podID, id := r.runningPod("pod")
		wait := before(r, podID)
		return func(context.Context) error {
				time.Sleep(wait)
				return nil
			}, func() {
				time.Sleep(2 * reconcileEvery) // A failure puts off the next try.
				assert.True(r.t, r.pauseRuns(podID))
				assert.Equal(r.t, ready, r.podStatus(podID).GetState())
				assert.Equal(r.t, running, r.status(id).GetState())
			}
	}}
}

// latePauseScenarios are for containerd alone.
var latePauseScenarios = []scenario{
	latePauseScenario("a late pause container", func(*rig, string) time.Duration { return lullAfter + lullAfter/5 }),
	latePauseScenario("a late pause container that was killed", func(r *rig, podID string) time.Duration {
		r.lull()
		time.AfterFunc(time.Millisecond, func() { r.daemon.Exit(podID, backend.KilledCode) })
		return 2 * firstPauseRetry
	}),
	{"CreateContainer that joins a late pause container", func(r *rig) (func(context.Context) error, func()) {
		podID, _ := r.runningPod("pod")
		r.lull()
		return func(ctx context.Context) error {
				_, err := r.tryCreate(ctx, podID, "sharing", sleeper, joinPodPID)
				return err
			}, func() {
				assert.True(r.t, r.pauseRuns(podID))
				assert.False(r.t, r.service().pods.ByID(podID).View().GetPauseOptional())
			}
	}},
	{"RemovePodSandbox with a late pause container", func(r *rig) (func(context.Context) error, func()) {
		podID, _ := r.runningPod("pod")
		r.lull()
		return func(ctx context.Context) error { return r.tryRemovePod(ctx, podID) }, func() { assert.Empty(r.t, r.pods()) }
	}},
}

var scenarios = []scenario{
	runPodScenario("RunPodSandbox"),
	runPodScenario("RunPodSandbox with a shared PID namespace", sharedPID),
	runPodScenario("RunPodSandbox with a sandboxed runtime", sandboxedHandler),
	runPodScenario("RunPodSandbox on the node's network", hostNetwork),
	createScenario("CreateContainer"),
	createScenario("CreateContainer that needs a pause container", joinPodPID),
	startScenario("StartContainer", sleeper, running),
	startScenario("StartContainer that exits at once", "exit 3", exited),
	stopScenario("StopContainer", sleeper, 7),
	stopScenario("StopContainer that has to kill", stubborn, backend.KilledCode, sandboxedHandler),
	{"UpdateContainerResources", func(r *rig) (func(context.Context) error, func()) {
		id, wanted := r.run(r.runPod("pod"), "app", sleeper), &runtimeapi.LinuxContainerResources{CpuShares: 512, OomScoreAdj: 1000}
		return func(ctx context.Context) error { return r.tryUpdate(ctx, id, wanted) }, func() {
			assert.EqualValues(r.t, 512, r.status(id).GetResources().GetLinux().GetCpuShares())
			r.node.with(func() { assert.EqualValues(r.t, 1000, r.node.oomScores[id]) })
		}
	}},
	{"UpdatePodSandboxResources", func(r *rig) (func(context.Context) error, func()) {
		request := &runtimeapi.UpdatePodSandboxResourcesRequest{PodSandboxId: r.runPod("pod"), Resources: &runtimeapi.LinuxContainerResources{CpuShares: 512}}
		return func(ctx context.Context) error {
				_, err := call(ctx, r, (*Service).UpdatePodSandboxResources, request)
				return err
			}, func() {
				assert.EqualValues(r.t, 512, r.service().pods.ByID(request.GetPodSandboxId()).View().GetConfig().GetLinux().GetResources().GetCpuShares())
			}
	}},
	{"ExecSync that times out", func(r *rig) (func(context.Context) error, func()) {
		id := r.run(r.runPod("pod"), "app", sleeper)
		return func(ctx context.Context) error {
			_, err := r.tryExec(ctx, id, stubborn, 1)
			return errclass.Timeout.Ignore(err)
		}, func() { assert.Equal(r.t, running, r.status(id).GetState()) }
	}},
	{"RemoveContainer", func(r *rig) (func(context.Context) error, func()) {
		id := r.run(r.runPod("pod"), "app", sleeper)
		return func(ctx context.Context) error { return r.tryRemove(ctx, id) }, func() { assert.Empty(r.t, r.containers()) }
	}},
	{"StopPodSandbox", func(r *rig) (func(context.Context) error, func()) {
		podID, id := busyPod(r)
		return func(ctx context.Context) error { return r.tryStopPod(ctx, podID) }, func() {
			assert.Equal(r.t, notReady, r.podStatus(podID).GetState())
			assert.Len(r.t, r.containers(), 3)
			r.assertExit(id, backend.KilledCode, "Error")
		}
	}},
	{"RemovePodSandbox", func(r *rig) (func(context.Context) error, func()) {
		podID, _ := busyPod(r)
		return func(ctx context.Context) error { return r.tryRemovePod(ctx, podID) }, func() { assert.Empty(r.t, r.pods()) }
	}},
}

// A step is the nth call of one name during a scenario.
type step struct {
	call string
	nth  int
}

var (
	// supervisorCalls go on all the time, and are part of no scenario.
	supervisorCalls = []string{"Connect", "Watch", "Ping", "List", "Strangers"}
	readingCalls    = []string{"Inspect", "Cgroup", "Image", "Accounts", "ReadLinks", "OpenLog", "SetSysctls"}
)

// onSteps calls hook for each step from now on, in place of the step.
func (r *rig) onSteps(hook func(this step, do func() error) error) {
	var mu sync.Mutex
	seen := map[string]int{}
	r.intercept(func(_ context.Context, call string, do func() error) error {
		if slices.Contains(supervisorCalls, call) {
			return do()
		}
		mu.Lock()
		seen[call]++
		this := step{call, seen[call]}
		mu.Unlock()
		return hook(this, do)
	})
}

var errInjected = errors.New("injected failure")

// A mishap is one way to cut a call short at a step.
type mishap struct {
	name    string
	applies func(call string) bool
	strike  func(r *rig, do func() error) error
}

// A crash before a step leaves what a crash after the step before it does, so only one of the two is tried.
var mishaps = []mishap{
	{"crash after", func(call string) bool { return !slices.Contains(readingCalls, call) }, func(r *rig, do func() error) error {
		_ = do()
		r.crash()
		return errCrashed
	}},
	{"crash with a late", func(call string) bool { return slices.Contains(daemonRequests, call) }, func(r *rig, do func() error) error {
		r.crash()
		time.AfterFunc(time.Second, func() { _ = do() }) // The next server has had its first look by then.
		return errCrashed
	}},
	{"failure of", func(string) bool { return true }, func(*rig, func() error) error { return errInjected }},
	{"lost answer to", func(call string) bool { return slices.Contains(daemonRequests, call) || strings.HasPrefix(call, "CNI") }, func(_ *rig, do func() error) error {
		_ = do()
		return errclass.Unavailable.Errorf("the connection broke")
	}},
}

func TestEveryCallRecoversFromAMishapAtEveryStep(t *testing.T) {
	for _, kind := range fake.Kinds {
		all := scenarios
		if kind == fake.Containerd {
			all = slices.Concat(scenarios, latePauseScenarios)
		}
		for _, scenario := range all {
			t.Run(string(kind)+"/"+scenario.name, func(t *testing.T) {
				t.Parallel()
				for _, at := range stepsOf(t, kind, scenario) {
					for _, mishap := range mishaps {
						if mishap.applies(at.call) {
							t.Run(fmt.Sprint(mishap.name, " ", at.call, " ", at.nth), func(t *testing.T) {
								on(t, kind, func(_ *testing.T, r *rig) { r.cutShort(scenario, at, mishap) })
							})
						}
					}
				}
			})
		}
	}
}

// stepsOf runs a scenario undisturbed.
func stepsOf(t *testing.T, kind fake.Kind, scenario scenario) (steps []step) {
	on(t, kind, func(t *testing.T, r *rig) {
		call, outcome := scenario.prepare(r)
		synctest.Wait()
		var mu sync.Mutex
		r.onSteps(func(this step, do func() error) error {
			mu.Lock()
			steps = append(steps, this)
			mu.Unlock()
			return do()
		})
		require.NoError(t, call(t.Context()))
		synctest.Wait()
		r.intercept(nil)
		outcome()
		r.restart()
		outcome()
	})
	require.NotEmpty(t, steps)
	return steps
}

func (r *rig) cutShort(scenario scenario, at step, mishap mishap) {
	call, outcome := scenario.prepare(r)
	synctest.Wait()
	r.onSteps(func(this step, do func() error) error {
		if this == at {
			return mishap.strike(r, do)
		}
		return do()
	})
	err := call(r.t.Context())
	synctest.Wait()
	r.intercept(nil)
	if r.server.Load().crashed.Load() {
		r.start()
	} else if !strings.HasPrefix(at.call, "Save") {
		r.auditRecords()
	}
	// The server puts things right by itself: kubelet may never call again.
	r.settle()
	r.audit()
	if err != nil {
		require.NoError(r.t, call(r.t.Context()), "the retry after %v", err)
		synctest.Wait()
		r.audit()
	}
	outcome()
}
