// Package migrate moves a node from cri-dockerd or containerd's CRI plugin to criserver, and back.
//
// A move is a list of steps, each of which can be repeated. A journal says which has begun, and holds all that is
// needed to go on or to go back, so a later run needs nothing from a process that has since been stopped.
//
// A kubelet that does not find its pods on a new server starts them a second time. Two drop-ins prevent that,
// even across a reboot. One keeps kubelet from starting until just one server has pods, and the other keeps
// cri-dockerd from starting while the node is criserver's.
package migrate

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/criserver/criserver/cmd/criserver/internal/check"
	"github.com/criserver/criserver/cmd/criserver/internal/convert"
	"github.com/criserver/criserver/cmd/criserver/internal/migrate/node"
	"github.com/criserver/criserver/cmd/criserver/internal/migrate/pods"
	"github.com/criserver/criserver/internal/config"
)

// Criserver is what a move needs of the rest of the program.
type Criserver interface {
	CRIDockerdDefaults(ctx context.Context, binary string) ([]string, error)
	AskDocker(ctx context.Context, endpoint string) (*convert.Docker, error)
	FromCRIDockerd(args []string, target convert.Target) (*convert.Result, error)
	FromContainerd(ctx context.Context, from convert.Containerd, target convert.Target) (*convert.Result, error)
	DisablePlugin(ctx context.Context, from convert.Containerd) ([]convert.File, error)
	// Settings are those of a server with this config.yaml and the node's drop-ins.
	Settings(configFile []byte) (*config.Config, error)
	Check(ctx context.Context, settings *config.Config, kubeletDir string) (*check.Report, error)
	// SurveyAdoption returns, by sandbox ID, why a pod could not be adopted.
	SurveyAdoption(ctx context.Context, settings *config.Config) (map[string]error, error)
	// ForgetAdopted deletes a stopped server's records of adopted pods, and leaves those running.
	ForgetAdopted(settings *config.Config) error
}

// Mover moves one node. The caller of [Mover.Apply] or [Mover.Rollback] holds the lock on [Directory].
type Mover struct {
	Files     node.Files
	Systemd   node.Systemd
	Processes node.Processes
	Criserver Criserver
	Dial      func(socket string) (pods.Server, error)
	// KubeletHealthy asks kubelet's health port.
	KubeletHealthy func(ctx context.Context, address string) error

	// Backend is "" for the daemon that the old server uses.
	Backend string
	// Timeout bounds each wait. A grace period comes on top.
	Timeout time.Duration
	Out     io.Writer
}

// errMoved means that kubelet's server is criserver.
var errMoved = errors.New("kubelet already uses criserver")

// Show prints the plan, or how far a move has come. It changes nothing.
func (m *Mover) Show(ctx context.Context) error {
	j, err := readJournal(m.Files)
	if err != nil {
		return err
	} else if j != nil {
		m.say("%s", j.status())
		return nil
	}
	p, err := m.showPlan(ctx)
	if p != nil && len(p.obstacles) == 0 {
		m.say("\nNothing was changed. To carry this out, add --apply.")
	}
	return err
}

// showPlan returns nil for a node that needs no move.
func (m *Mover) showPlan(ctx context.Context) (*plan, error) {
	p, err := m.plan(ctx)
	if errors.Is(err, errMoved) {
		m.say("There is nothing to do: %v.", err)
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	m.printPlan(p)
	return p, nil
}

// Apply moves the node, or finishes a move that was cut short. If a step fails or ctx ends, it puts the node back.
func (m *Mover) Apply(ctx context.Context) error {
	j, err := readJournal(m.Files)
	if err != nil {
		return err
	}
	if j != nil && j.goingBack() {
		m.say("The way back to %s was cut short, and is finished first.", j.From)
		if err := (&move{m, j}).goBack(ctx); err != nil {
			return err
		}
		j = nil
	}
	switch {
	case j == nil:
		p, err := m.showPlan(ctx)
		if p == nil {
			return err
		}
		if len(p.obstacles) > 0 {
			return fmt.Errorf("--apply cannot move this node, and has changed nothing: %s", p.obstacles[0])
		}
		m.say("")
		j = p.journal
	case m.Backend != "" && m.Backend != j.Backend:
		return fmt.Errorf("this node's move is to the %s backend (for %s, run criserver migrate --rollback first)", j.Backend, m.Backend)
	case j.Phase == moved:
		return m.confirmMoved(j)
	default:
		m.say("Going on with the move from %s, which was cut short.", j.From)
	}
	return (&move{m, j}).goForward(ctx)
}

func (m *Mover) confirmMoved(j *journal) error {
	if k, _, err := m.findKubelet(); err == nil && k != nil && !node.SameSocket(k.Endpoint, j.Endpoint) {
		return fmt.Errorf("this node was moved to criserver, but kubelet now uses %s, from %s (point it at %s, or run criserver migrate --rollback)",
			k.Endpoint, k.Origin, j.Endpoint)
	}
	m.say("There is nothing to do. %s", j.status())
	return nil
}

// Rollback returns the node to its old server, from a move that is finished or was cut short.
func (m *Mover) Rollback(ctx context.Context) error {
	j, err := readJournal(m.Files)
	if err != nil {
		return err
	}
	if j == nil {
		if k, _, err := m.findKubelet(); err == nil && k != nil {
			if _, err := m.findServer(ctx, k.Endpoint); errors.Is(err, errMoved) {
				return fmt.Errorf("kubelet uses criserver, but %s does not exist, so the old server is unknown (go back by hand, as docs/migration.md says)", journalFile)
			}
		}
		m.say("There is nothing to do: this node has no move to undo.")
		return nil
	}
	v := &move{m, j}
	switch j.Phase {
	case moving:
		j.Phase = undoing
	case moved:
		if err := v.checkWayBack(ctx); err != nil {
			return fmt.Errorf("nothing was changed: %w", err)
		}
		j.Phase = rollingBack
	}
	return v.goBack(ctx)
}

// say ignores an error, because a move must go on when its terminal is gone.
func (m *Mover) say(format string, args ...any) { _, _ = fmt.Fprintf(m.Out, format+"\n", args...) }
