package migrate

import (
	"context"
	"os"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/cmd/criserver/internal/migrate/node"
	"github.com/criserver/criserver/internal/config"
)

// on runs a test on a new node for each route, in virtual time.
func on(t *testing.T, routes []route, test func(t *testing.T, n *fakeNode)) {
	for _, r := range routes {
		t.Run(r.String(), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				n := newFakeNode(t, r)
				defer func() {
					if t.Failed() {
						t.Log(&n.out)
					}
				}()
				test(t, n)
			})
		})
	}
}

func isQuestion(effect string) bool {
	return slices.Contains([]string{"Version", "Status", "RuntimeConfig", "ListPodSandbox", "ListContainers", "PodSandboxStatus", "survey"}, effect)
}

// changes records, from now on, each effect that is no mere question.
func (n *fakeNode) changes() *[]string {
	var names []string
	n.onEffect = func(name string) error {
		if !isQuestion(name) {
			names = append(names, name)
		}
		return nil
	}
	return &names
}

func TestASecondRunChangesNothing(t *testing.T) {
	on(t, routes, func(t *testing.T, n *fakeNode) {
		for _, run := range []func() error{n.apply, n.rollback} {
			require.NoError(t, run())
			changes := n.changes()
			require.NoError(t, run())
			assert.Empty(t, *changes)
		}
	})
}

func TestPodsOnTheNodesNetworkStopLast(t *testing.T) {
	on(t, []route{inPlace}, func(t *testing.T, n *fakeNode) {
		etcd, changes := n.runningID("etcd", pluginSocket), n.changes()
		require.NoError(t, n.apply())
		before := (*changes)[:slices.Index(*changes, "StopContainer "+etcd)]
		assert.Equal(t, 2, strings.Count(strings.Join(before, " "), "RemovePodSandbox"))
	})
}

func TestAPodThatCannotBeAdoptedIsStoppedFirst(t *testing.T) {
	on(t, []route{adopting}, func(t *testing.T, n *fakeNode) {
		n.want(&wantedPod{name: "odd", grace: 10, unadoptable: true})
		etcd, odd := n.runningID("etcd", dockerdSocket), n.runningID("odd", dockerdSocket)
		require.NoError(t, n.apply())
		n.assertMoved()
		assert.Equal(t, etcd, n.runningID("etcd", ourSocket))
		assert.NotEqual(t, odd, n.runningID("odd", ourSocket))
		assert.Contains(t, n.out.String(), "default/odd: stopped, with up to 10s to exit, and started anew; it cannot be adopted: its checkpoint is missing")
	})
}

func TestRollbackRestartsEvenAdoptedPods(t *testing.T) {
	on(t, []route{adopting}, func(t *testing.T, n *fakeNode) {
		require.NoError(t, n.apply())
		etcd := n.runningID("etcd", ourSocket)
		require.NoError(t, n.rollback())
		assert.NotEqual(t, etcd, n.runningID("etcd", dockerdSocket))
	})
}

func TestOnlyPodsThatKubeletWantsAreAwaited(t *testing.T) {
	on(t, []route{inPlace}, func(t *testing.T, n *fakeNode) {
		n.want(&wantedPod{name: "job", once: true})
		deleted := n.want(&wantedPod{name: "deleted"})
		time.Sleep(time.Hour)
		n.want(&wantedPod{name: "about-to-crash", failsOn: ourSocket})
		n.onEffect = func(name string) error {
			if name == "start kubelet.service" {
				n.wanted = slices.DeleteFunc(n.wanted, func(pod *wantedPod) bool { return pod == deleted })
				delete(n.files, "/var/lib/kubelet/pods/deleted/etc-hosts")
			}
			return nil
		}
		require.NoError(t, n.apply())
		assert.Contains(t, n.out.String(), "default/job has ended, or was deleted")
		assert.Contains(t, n.out.String(), "default/deleted has ended, or was deleted")
	})
}

func TestASteadyPodThatNowFailsUndoesTheMove(t *testing.T) {
	on(t, []route{inPlace}, func(t *testing.T, n *fakeNode) {
		n.want(&wantedPod{name: "picky", failsOn: ourSocket})
		time.Sleep(time.Hour)
		before := n.state()
		assert.ErrorContains(t, n.apply(), "gave up after 1m0s (--timeout): default/picky does not run its container main")
		n.assertBack(before)
	})
}

func TestAFindingEndsTheMoveBeforeKubeletStops(t *testing.T) {
	on(t, routes, func(t *testing.T, n *fakeNode) {
		n.findings = func() []string { return []string{networkCheck} }
		before, changes := n.state(), n.changes()
		assert.ErrorContains(t, n.apply(), "pods would not run: cni: it is wrong (Put it right.)")
		assert.NotContains(t, *changes, "stop kubelet.service")
		n.assertBack(before)
	})
}

func TestFindingsAfterThePodsHaveStopped(t *testing.T) {
	late := func(n *fakeNode, name string) {
		n.findings = func() []string { return map[bool][]string{true: {name}}[n.serves(ourSocket)] }
	}
	on(t, []route{inPlace}, func(t *testing.T, n *fakeNode) {
		before := n.state()
		late(n, "daemon")
		assert.ErrorContains(t, n.apply(), "step check: pods would not run: daemon")
		n.assertBack(before)

		late(n, networkCheck)
		require.NoError(t, n.apply(), "an add-on writes its configuration again once it runs")
		assert.Contains(t, n.out.String(), "warning: cni: it is wrong")
	})
}

func TestABrokenHandlerEndsTheMoveOnlyIfAPodUsesIt(t *testing.T) {
	on(t, []route{inPlace}, func(t *testing.T, n *fakeNode) {
		n.want(&wantedPod{name: "gpu", handler: "nvidia"})
		n.brokenHandler = "nvidia"
		assert.ErrorContains(t, n.apply(), "step check-early: pods would not run: runtime-handlers: nvidia is missing")

		n.brokenHandler = "kata"
		require.NoError(t, n.apply())
		assert.Contains(t, n.out.String(), "warning: runtime-handlers: kata is missing")
	})
}

func TestAKubeletOutsideItsUnitEndsTheMove(t *testing.T) {
	on(t, []route{inPlace}, func(t *testing.T, n *fakeNode) {
		etcd := n.runningID("etcd", pluginSocket)
		n.onEffect = func(name string) error {
			if name == "stop kubelet.service" {
				n.strays = []node.Process{{PID: 7, Args: []string{"kubelet"}}}
			}
			return nil
		}
		assert.ErrorContains(t, n.apply(), "kubelet still runs, as process 7")
		assert.Equal(t, etcd, n.runningID("etcd", pluginSocket))
	})
}

func TestACriserverThatWasStartedTooEarly(t *testing.T) {
	on(t, routes, func(t *testing.T, n *fakeNode) {
		n.files.Set(config.DefaultFile, "log-level: debug\n")
		n.units["criserver.socket"].enabled, n.units["criserver.service"].enabled = true, true
		require.NoError(t, n.start("criserver.service"))
		before := n.state()
		require.NoError(t, n.apply())
		n.assertMoved()
		assert.Contains(t, n.out.String(), config.DefaultFile+" exists, and is replaced")
		require.NoError(t, n.rollback())
		n.assertBack(before)
	})
}

func TestRollbackAfterLaterEdits(t *testing.T) {
	on(t, []route{{criDockerd, config.Containerd}}, func(t *testing.T, n *fakeNode) {
		require.NoError(t, n.apply())
		// kubeadm 1.34 moves the endpoint from the flag to the files.
		n.files.Set(kubeletFlags, `KUBELET_KUBEADM_ARGS="--v=2"`)
		n.files.Set(kubeletConfig, "maxPods: 7\ncontainerRuntimeEndpoint: unix://"+ourSocket+"\n")
		n.files.Set("/var/lib/kubelet/instance-config.yaml", "containerRuntimeEndpoint: unix://"+ourSocket+"\n")
		edited := n.files.Text(containerdFile) + "oom_score = 1\n"
		n.files.Set(containerdFile, edited)

		require.NoError(t, n.rollback())
		n.assertRunsOn(dockerdSocket)
		assert.Equal(t, `KUBELET_KUBEADM_ARGS="--v=2"`, n.files.Text(kubeletFlags))
		assert.Equal(t, "maxPods: 7\ncontainerRuntimeEndpoint: unix://"+dockerdSocket+"\n", n.files.Text(kubeletConfig))
		assert.Contains(t, n.files.Text("/var/lib/kubelet/instance-config.yaml"), dockerdSocket)
		assert.Equal(t, "version = 2\n", n.files.Text(containerdFile))
		assert.Equal(t, edited, n.files.Text(keptDirectory+containerdFile))
		assert.Contains(t, n.out.String(), "warning: "+containerdFile+" was edited after the move")
	})
}

func TestRollbackRestoresABarePathAfterLaterEdits(t *testing.T) {
	on(t, []route{inPlace}, func(t *testing.T, n *fakeNode) {
		n.files.Set(kubeletUnitFile, "[Service]\nExecStart=/usr/bin/kubelet --image-service-endpoint=unix://${SOCKET}\n")
		n.files.Set(kubeletFlags, "SOCKET="+pluginSocket+"\n")
		require.NoError(t, n.apply())
		require.Equal(t, "SOCKET="+ourSocket+"\n", n.files.Text(kubeletFlags))
		n.files.Set(kubeletFlags, "SOCKET="+ourSocket+"\nA=1\n")
		require.NoError(t, n.rollback())
		assert.Equal(t, "SOCKET="+pluginSocket+"\nA=1\n", n.files.Text(kubeletFlags))
	})
}

func TestAnEditDuringTheMoveIsKept(t *testing.T) {
	on(t, []route{inPlace}, func(t *testing.T, n *fakeNode) {
		n.onEffect = func(name string) error {
			if name == "stop kubelet.service" {
				n.files.Set(kubeletConfig, "maxPods: 7\n")
			}
			return nil
		}
		assert.ErrorContains(t, n.apply(), kubeletConfig+" has changed since the move was planned")
		assert.Equal(t, "maxPods: 7\n", n.files.Text(kubeletConfig))
		n.assertRunsOn(pluginSocket)
	})
}

func TestRollbackIsRefusedWhileItCouldNotFinish(t *testing.T) {
	for want, spoil := range map[string]func(*fakeNode){
		"cri-docker.socket is missing or masked": func(n *fakeNode) { delete(n.units, "cri-docker.socket") },
		"only criserver can stop its pods": func(n *fakeNode) {
			n.stop("criserver.service")
			n.units["criserver.service"].broken = true
		},
		"the old server is unknown": func(n *fakeNode) { delete(n.files, journalFile) },
		"has version 2":             func(n *fakeNode) { n.files.Set(journalFile, `{"version": 2, "phase": 3}`) },
		"is damaged":                func(n *fakeNode) { n.files.Set(journalFile, n.files.Text(journalFile)[:100]) },
		`there is no step "dance"`: func(n *fakeNode) {
			n.files.Set(journalFile, strings.Replace(n.files.Text(journalFile), `"wait"`, `"dance"`, 1))
		},
	} {
		on(t, []route{adopting}, func(t *testing.T, n *fakeNode) {
			require.NoError(t, n.apply())
			spoil(n)
			before := n.state()
			assert.ErrorContains(t, n.rollback(), want)
			assert.Equal(t, before, n.state())
		})
	}
}

func TestKubeletStaysOffWhileCriserverMayHavePods(t *testing.T) {
	on(t, []route{inPlace}, func(t *testing.T, n *fakeNode) {
		before, m := n.state(), n.mover()
		m.KubeletHealthy = func(context.Context, string) error {
			n.stop("criserver.service")
			n.units["criserver.service"].broken = true
			return errInjected
		}
		assert.ErrorContains(t, m.Apply(t.Context()), "run criserver migrate --rollback")
		n.meddle()
		assert.False(t, n.units["kubelet.service"].active)

		n.units["criserver.service"].broken = false
		require.NoError(t, n.rollback())
		n.assertBack(before)
	})
}

func TestAMovedNodeKeepsItsBackend(t *testing.T) {
	on(t, []route{inPlace}, func(t *testing.T, n *fakeNode) {
		require.NoError(t, n.apply())
		m := n.mover()
		m.Backend = config.Docker
		assert.ErrorContains(t, m.Apply(t.Context()), "run criserver migrate --rollback first")
	})
}

// The file stands for what is on users' disks, and is never rewritten.
func TestRollbackReadsAJournalOfVersion1(t *testing.T) {
	stored, err := os.ReadFile("testdata/journal-v1.json")
	require.NoError(t, err)
	on(t, []route{{criDockerd, config.Containerd}}, func(t *testing.T, n *fakeNode) {
		before := n.state()
		require.NoError(t, n.apply())
		assert.Equal(t, os.FileMode(0o600), n.files[journalFile].Mode)
		n.files.Set(journalFile, string(stored))
		n.files.Set(config.DefaultFile, "backend: containerd\nadopt-pods: false\n") // What that move wrote.
		require.NoError(t, n.rollback())
		n.assertBack(before)
	})
}
