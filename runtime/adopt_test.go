package runtime

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/backend/fake"
	"github.com/criserver/criserver/internal/cridockerd"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/state"
	"github.com/criserver/criserver/proto/statev1"
)

// oldNode is a node whose server is down, with one pod of cri-dockerd's.
type oldNode struct {
	*rig
	pod, running, exited string
}

func onOldNode(t *testing.T, test func(*testing.T, oldNode)) {
	on(t, fake.Docker, func(t *testing.T, r *rig) {
		r.crash()
		synctest.Wait()
		r.options.AdoptPods = true
		n := oldNode{rig: r, pod: r.runOldPod("old")}
		n.running, n.exited = r.runOldContainer(n.pod, "app", 0), r.runOldContainer(n.pod, "init", 3)
		test(t, n)
	})
}

func (n oldNode) assertUntouched() {
	n.t.Helper()
	inDaemon := n.daemon.Containers()
	for _, id := range []string{n.pod, n.running} {
		assert.Equal(n.t, backend.Running, inDaemon[id].State.Phase)
		assert.Empty(n.t, inDaemon[id].Signals)
		assert.Equal(n.t, 1, inDaemon[id].Runs)
	}
	assert.Contains(n.t, inDaemon, n.exited)
	n.node.with(func() { assert.Contains(n.t, n.node.leases, n.pod) })
}

func (n oldNode) assertAdopted() {
	n.t.Helper()
	n.assertUntouched()
	assert.Equal(n.t, ready, n.podStatus(n.pod).GetState())
	assert.Equal(n.t, running, n.status(n.running).GetState())
	assert.EqualValues(n.t, 3, n.status(n.exited).GetExitCode())
	assert.FileExists(n.t, filepath.Join(n.root, "pods", n.pod, resolvFile))
}

func (n oldNode) assertForgotten() {
	n.t.Helper()
	n.assertUntouched()
	assert.Empty(n.t, append(namesIn(n.root+"/pods"), append(namesIn(n.root+"/containers"), namesIn(n.options.RunDir)...)...))
	n.node.with(func() { assert.Empty(n.t, n.node.mounts) })
}

func TestAdoptionRecoversFromAMishapAtEveryStep(t *testing.T) {
	var steps []step
	onOldNode(t, func(_ *testing.T, n oldNode) {
		var mu sync.Mutex
		n.onSteps(func(this step, do func() error) error {
			mu.Lock()
			steps = append(steps, this)
			mu.Unlock()
			return do()
		})
		n.start()
		n.intercept(nil)
		n.assertAdopted()
	})
	require.Contains(t, steps, step{"SavePod", 2}, "the commit")
	for _, at := range steps {
		for _, mishap := range mishaps {
			if !mishap.applies(at.call) {
				continue
			}
			t.Run(fmt.Sprint(mishap.name, " ", at.call, " ", at.nth), func(t *testing.T) {
				onOldNode(t, func(_ *testing.T, n oldNode) {
					n.onSteps(func(this step, do func() error) error {
						if this == at {
							return mishap.strike(n.rig, do)
						}
						return do()
					})
					n.launch()
					synctest.Wait()
					n.intercept(nil)
					n.assertUntouched()
					if n.server.Load().crashed.Load() {
						n.start()
						n.assertAdopted() // The first list is whole.
					}
					n.settle()
					n.assertAdopted()
					n.audit()
				})
			})
		}
	}
}

func TestAdoptionCutShortIsUndoneWithoutTheSetting(t *testing.T) {
	onOldNode(t, func(_ *testing.T, n oldNode) {
		n.onSteps(func(this step, do func() error) error {
			err := do()
			if this == (step{"SaveContainer", 1}) {
				n.crash()
			}
			return err
		})
		n.launch()
		synctest.Wait()
		n.intercept(nil)
		n.options.AdoptPods = false
		n.start()
		n.settle()
		n.assertForgotten()

		n.options.AdoptPods = true
		n.restart()
	})
}

func TestNothingIsListedUntilCRIDockerdHasStopped(t *testing.T) {
	onOldNode(t, func(t *testing.T, n oldNode) {
		n.node.with(func() { n.node.oldServerRuns = true })
		n.launch()
		n.settle()
		assert.ErrorContains(t, n.service().Ready(), "cri-dockerd still answers")
		_, err := n.tryListPods(t.Context())
		assert.ErrorIs(t, err, errclass.Unavailable)
		n.assertForgotten()

		n.node.with(func() { n.node.oldServerRuns = false })
		n.awaitReady()
		n.assertAdopted()
	})
}

func TestARefusedPodIsNamedAndLeftAlone(t *testing.T) {
	onOldNode(t, func(t *testing.T, n oldNode) {
		n.node.with(func() { n.node.oldPods[n.pod].Refusal = errors.New("it is odd") })
		n.daemon.SetOtherPods("k8s_app_old")
		n.launch()
		n.settle()
		assert.ErrorContains(t, n.service().Ready(), "Not adopted: old ("+n.pod[:13]+"): it is odd")
		n.assertForgotten()

		n.node.with(func() { n.node.oldPods[n.pod].Refusal = nil })
		n.daemon.SetOtherPods()
		n.awaitReady()
		n.assertAdopted()
		again := podRequest("old")
		again.Config.Metadata.Attempt++
		_, err := call(t.Context(), n.rig, (*Service).RunPodSandbox, again)
		assert.ErrorIs(t, err, errclass.Exists, "kubelet may not have listed it yet")
		require.NoError(t, n.tryStopPod(t.Context(), n.pod))
		_, err = call(t.Context(), n.rig, (*Service).RunPodSandbox, again)
		assert.NoError(t, err)
	})
}

func TestAContainerThatCRIDockerdMadeLateIsAdopted(t *testing.T) {
	onOldNode(t, func(t *testing.T, n oldNode) {
		n.start()
		late := n.runOldContainer(n.pod, "late", 0)
		n.settle()
		assert.Equal(t, running, n.status(late).GetState())
		n.audit()
	})
}

func TestAnAdoptedPodLivesLikeAnyOther(t *testing.T) {
	onOldNode(t, func(t *testing.T, n oldNode) {
		n.start()
		n.options.AdoptPods = false
		n.restart()
		n.assertAdopted()
		require.NoError(t, n.tryStop(t.Context(), n.running, 5))
		n.assertExit(n.running, 7, "Error")
		assert.Equal(t, running, n.status(n.run(n.pod, "new", sleeper, joinPodPID)).GetState())
		n.audit()

		require.NoError(t, n.tryRemovePod(t.Context(), n.pod))
		n.node.with(func() { assert.Empty(t, n.node.oldPods, "cri-dockerd's files") })
	})
}

func (n oldNode) losePodRecord(adopt bool) {
	n.crash()
	synctest.Wait()
	require.NoError(n.t, os.WriteFile(filepath.Join(n.root, "pods", n.pod, "record"), []byte("torn"), 0o600))
	n.options.AdoptPods = adopt
	n.start()
	n.settle()
}

func TestAnAdoptedPodOutlivesTheLossOfItsRecord(t *testing.T) {
	onOldNode(t, func(_ *testing.T, n oldNode) {
		n.start()
		n.losePodRecord(true)
		n.assertAdopted()
		n.audit()
		n.losePodRecord(false)
		n.assertForgotten()

		n.options.AdoptPods = true
		n.restart()
	})
}

func TestALostAdoptionWithAContainerOfOursKeepsItsAddressUntilItIsStopped(t *testing.T) {
	onOldNode(t, func(t *testing.T, n oldNode) {
		n.start()
		ours := n.run(n.pod, "new", sleeper)
		n.losePodRecord(false)
		n.daemon.Exit(ours, 1)
		n.settle()
		n.assertUntouched()
		assert.Equal(t, running, n.status(n.running).GetState())

		require.NoError(t, n.tryRemovePod(t.Context(), n.pod))
		assert.Empty(t, n.daemon.Containers())
		n.node.with(func() { assert.Empty(t, n.node.leases) })
	})
}

func TestAPodOfOursIsNotAdoptedForWhatCRIDockerdAddedToIt(t *testing.T) {
	on(t, fake.Docker, func(t *testing.T, r *rig) {
		run, err := call(t.Context(), r, (*Service).RunPodSandbox, podRequest("web"))
		require.NoError(t, err)
		pod := run.GetPodSandboxId()
		r.run(pod, "app", sleeper)
		r.crash()
		synctest.Wait()
		r.node.with(func() {
			r.node.oldPods[pod] = &cridockerd.Pod{Name: "web", Record: &statev1.Pod{
				Key: pod, Id: pod, Adopted: true, Phase: statev1.Pod_BROKEN, Config: podRequest("web").GetConfig(), Attachment: &statev1.Attachment{Config: []byte("{}")},
			}}
		})
		added := r.runOldContainer(pod, "added", 1)
		r.options.AdoptPods = true
		r.start()
		r.settle()
		assert.Equal(t, ready, r.podStatus(pod).GetState())
		r.node.with(func() { assert.Contains(t, r.node.leases, pod) })
		assert.Contains(t, *r.service().adoption.refused.Load(), "criserver made the pod")
		r.daemon.Delete(added)
	})
}

func TestForgettingGivesPodsBackAsTheyRun(t *testing.T) {
	onOldNode(t, func(t *testing.T, n oldNode) {
		forget := func() error {
			n.crash()
			synctest.Wait()
			store, err := state.Open(n.root)
			require.NoError(t, err)
			defer store.Close()
			return n.node.system(&server{rig: n.rig}, store).forgetAdopted(store, n.options.RunDir)
		}
		n.start()
		ours := n.run(n.pod, "new", sleeper)
		assert.ErrorContains(t, forget(), "has containers that criserver made")
		n.start()
		require.NoError(t, n.tryRemove(t.Context(), ours))
		require.NoError(t, forget())
		n.assertForgotten()
		n.start()
	})
}

func TestPodsOnTheOtherDaemonKeepTheServerFromBeingReady(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		var beside atomic.Pointer[[]string]
		beside.Store(&[]string{"kube-system/etcd"})
		r.options.OtherDaemon = func(context.Context) ([]string, error) { return *beside.Load(), nil }
		r.crash()
		synctest.Wait()
		r.launch()
		r.settle()
		assert.ErrorContains(t, r.service().Ready(), "kube-system/etcd")
		beside.Store(new([]string))
		r.awaitReady()
	})
}
