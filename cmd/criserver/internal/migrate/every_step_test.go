package migrate

import (
	"context"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// fault strikes one run at one of its effects.
type fault struct {
	name string
	// kill fails every later effect too. late lets the effect happen, and loses its answer.
	kill, late, interrupt bool
	// then is what happens to the node before the next run.
	then func(*fakeNode)
}

var (
	kills = []fault{
		{name: "kill", kill: true, then: (*fakeNode).meddle},
		{name: "power cut", kill: true, then: (*fakeNode).reboot},
	}
	failures = []fault{{name: "failure"}, {name: "lost answer", late: true}, {name: "interrupt", interrupt: true}}
)

// strike makes a run with a fault at its nth effect. It returns that effect's name, or "" if there were fewer.
func (f fault) strike(n *fakeNode, nth int, run func(*Mover, context.Context) error) (struck string, err error) {
	ctx, interrupt := context.WithCancel(n.t.Context())
	defer interrupt()
	count := 0
	hook := func(name string) error {
		// A kill at a question leaves the node as one at the next change does.
		if f.kill && count < nth && isQuestion(name) {
			return nil
		}
		if count++; count == nth {
			struck = name
		}
		switch {
		case count == nth && f.interrupt:
			interrupt()
		case count == nth, count > nth && f.kill:
			return errInjected
		}
		return nil
	}
	if f.late {
		n.afterEffect = hook
	} else {
		n.onEffect = hook
	}
	err = run(n.mover(), ctx)
	n.onEffect, n.afterEffect = nil, nil
	if f.then != nil {
		f.then(n)
	}
	return struck, err
}

// atEveryEffect calls a test with a new node for each route, fault and effect.
func atEveryEffect(t *testing.T, faults []fault, test func(t *testing.T, n *fakeNode, f fault, nth int) (struck string)) {
	for _, r := range routes {
		for _, f := range faults {
			t.Run(r.String()+"/"+f.name, func(t *testing.T) {
				t.Parallel()
				synctest.Test(t, func(t *testing.T) {
					for nth := 1; ; nth++ {
						n := newFakeNode(t, r)
						struck := test(t, n, f, nth)
						require.False(t, t.Failed(), "at effect %d, %s:\n%s", nth, struck, &n.out)
						if struck == "" {
							require.Greater(t, nth, 15, "effects were counted")
							return
						}
					}
				})
			})
		}
	}
}

// assertNotRestarted holds on the adopting route, unless the node was rebooted.
func assertNotRestarted(n *fakeNode, f fault, etcd string) {
	if n.route == adopting && f.name != "power cut" {
		assert.Equal(n.t, etcd, n.runningID("etcd", n.kubeletSocket), "etcd was not restarted")
	}
}

func TestASecondApplyFinishesAKilledOne(t *testing.T) {
	atEveryEffect(t, kills, func(t *testing.T, n *fakeNode, f fault, nth int) string {
		before, etcd := n.state(), n.runningID("etcd", n.oldSocket())
		struck, _ := f.strike(n, nth, (*Mover).Apply)
		assert.NoError(t, n.apply())
		n.assertMoved()
		assertNotRestarted(n, f, etcd)
		n.reboot()
		n.meddle()
		n.assertMoved()
		assert.NoError(t, n.rollback())
		n.assertBack(before)
		return struck
	})
}

func TestRollbackUndoesAKilledApply(t *testing.T) {
	atEveryEffect(t, kills, func(t *testing.T, n *fakeNode, f fault, nth int) string {
		before, etcd := n.state(), n.runningID("etcd", n.oldSocket())
		struck, _ := f.strike(n, nth, (*Mover).Apply)
		assert.NoError(t, n.rollback())
		n.assertBack(before)
		if struck != "" {
			assertNotRestarted(n, f, etcd)
		}
		return struck
	})
}

func TestAFailedApplyPutsTheNodeBack(t *testing.T) {
	atEveryEffect(t, failures, func(t *testing.T, n *fakeNode, f fault, nth int) string {
		before, etcd := n.state(), n.runningID("etcd", n.oldSocket())
		struck, err := f.strike(n, nth, (*Mover).Apply)
		// A question that fails is asked again, and the move then succeeds.
		if err == nil {
			if !f.interrupt {
				assert.NotRegexp(t, "^(write|start|stop|Stop|Remove|check)", struck)
			}
			n.assertMoved()
		} else {
			n.assertBack(before)
		}
		assertNotRestarted(n, f, etcd)
		return struck
	})
}

func TestASecondRollbackFinishesTheFirst(t *testing.T) {
	atEveryEffect(t, append(kills, failures...), func(t *testing.T, n *fakeNode, f fault, nth int) string {
		before := n.state()
		assert.NoError(t, n.apply())
		struck, _ := f.strike(n, nth, (*Mover).Rollback)
		assert.NoError(t, n.rollback())
		n.assertBack(before)
		return struck
	})
}

func TestApplyAfterAKilledRollbackMovesAgain(t *testing.T) {
	atEveryEffect(t, kills, func(t *testing.T, n *fakeNode, f fault, nth int) string {
		assert.NoError(t, n.apply())
		struck, _ := f.strike(n, nth, (*Mover).Rollback)
		assert.NoError(t, n.apply())
		n.assertMoved()
		return struck
	})
}

// The move fails at its last step, so that the way back has everything to undo.
func TestAKilledUndoIsFinished(t *testing.T) {
	atEveryEffect(t, kills, func(t *testing.T, n *fakeNode, f fault, nth int) string {
		before, etcd := n.state(), n.runningID("etcd", n.oldSocket())
		struck, err := f.strike(n, nth, func(m *Mover, ctx context.Context) error {
			m.Timeout = 2 * pollInterval
			m.KubeletHealthy = func(context.Context, string) error { return map[string]error{ourSocket: errInjected}[n.kubeletSocket] }
			return m.Apply(ctx)
		})
		assert.Error(t, err)
		assert.NoError(t, n.rollback())
		n.assertBack(before)
		assertNotRestarted(n, f, etcd)
		return struck
	})
}
