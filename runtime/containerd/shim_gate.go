package containerd

import (
	"context"
	"sync"

	"github.com/criserver/criserver/internal/host/poll"
)

// shimGates keep a pod's shim from leaving in the middle of a task's create.
//
// A pod's tasks share one shim. After each deletion containerd asks it to shut down, which it does if
// it has no task, and a task counts only once the OCI runtime has created it (Create and Shutdown in
// containerd's cmd/containerd-shim-runc-v2/task/service.go). So a create and a deletion may overlap
// only while a third task keeps the shim alive. Otherwise one waits for the other, however long that
// takes: a stop interrupts a create that hangs.
type shimGates struct {
	mu    sync.Mutex
	gates map[string]*shimGate
}

type shimGate struct {
	// tasks are those that the shim has, and that nobody is deleting.
	tasks              map[string]bool
	creating, deleting int
}

func (g *shimGate) hasTaskBesides(id string) bool {
	return len(g.tasks) > 1 || len(g.tasks) == 1 && !g.tasks[id]
}

func (g *shimGate) admitsDeletion(id string) bool { return g.creating == 0 || g.hasTaskBesides(id) }

func (g *shimGates) with(podID string, use func(*shimGate)) {
	g.mu.Lock()
	defer g.mu.Unlock()
	gate := g.gates[podID]
	if gate == nil {
		gate = &shimGate{tasks: map[string]bool{}}
	}
	use(gate)
	if g.gates == nil {
		g.gates = map[string]*shimGate{}
	}
	g.gates[podID] = gate
	if len(gate.tasks)+gate.creating+gate.deleting == 0 {
		delete(g.gates, podID)
	}
}

// observe tells the gate whether a task exists, for one that it did not see created or deleted.
func (g *shimGates) observe(podID, id string, exists bool) {
	g.with(podID, func(gate *shimGate) {
		if delete(gate.tasks, id); exists {
			gate.tasks[id] = true
		}
	})
}

// enterCreate waits until a create is safe. Creates may overlap once the first has a shim listening.
// Before that, each would start a shim of its own.
func (g *shimGates) enterCreate(ctx context.Context, podID, id string, listening func() bool) (leave func(created bool), err error) {
	err = poll.Quick.Until(ctx, func() (entered bool) {
		g.with(podID, func(gate *shimGate) {
			if entered = gate.hasTaskBesides(id) || gate.deleting == 0 && (gate.creating == 0 || listening()); entered {
				gate.creating++
			}
		})
		return entered
	})
	return func(created bool) {
		g.with(podID, func(gate *shimGate) {
			if gate.creating--; created {
				gate.tasks[id] = true
			}
		})
	}, err
}

// alone reports whether the pod has no other task.
func (g *shimGates) alone(podID, id string) (alone bool) {
	g.with(podID, func(gate *shimGate) { alone = !gate.hasTaskBesides(id) })
	return alone
}

// mayDelete reports whether a deletion would go ahead at once.
func (g *shimGates) mayDelete(podID, id string) (open bool) {
	g.with(podID, func(gate *shimGate) { open = gate.admitsDeletion(id) })
	return open
}

func (g *shimGates) enterDelete(ctx context.Context, podID, id string) (leave func(), err error) {
	err = poll.Quick.Until(ctx, func() (entered bool) {
		g.with(podID, func(gate *shimGate) {
			if entered = gate.admitsDeletion(id); entered {
				delete(gate.tasks, id)
				gate.deleting++
			}
		})
		return entered
	})
	return func() { g.with(podID, func(gate *shimGate) { gate.deleting-- }) }, err
}
