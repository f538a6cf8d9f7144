package migrate

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/criserver/criserver/cmd/criserver/internal/migrate/pods"
	"github.com/criserver/criserver/internal/config"
)

const pollInterval = time.Second

// move is a [Mover] at work on one journal.
type move struct {
	*Mover
	*journal
}

// stepName is stored in the journal, so none may be renamed.
type stepName string

// step can be repeated, whether it was finished or cut short, and also after a reboot.
type step struct {
	name  stepName
	title string
	run   func(*move, context.Context) error
}

func indexOf(steps []step, name stepName) int {
	return slices.IndexFunc(steps, func(s step) bool { return s.name == name })
}

// runSteps starts at the step that the journal's cursor names, and advances that.
func (v *move) runSteps(ctx context.Context, label string, steps []step, cursor *stepName) error {
	for i := max(indexOf(steps, *cursor), 0); i < len(steps); i++ {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		former := *cursor
		*cursor = steps[i].name
		if err := v.save(v.Files); err != nil {
			*cursor = former
			return err
		}
		v.say("[%s%d/%d] %s", label, i+1, len(steps), steps[i].title)
		if err := steps[i].run(v, ctx); err != nil {
			if ctx.Err() != nil {
				err = context.Cause(ctx)
			}
			return fmt.Errorf("step %s: %w", *cursor, err)
		}
	}
	return nil
}

func (v *move) goForward(ctx context.Context) error {
	err := v.runSteps(ctx, "", v.forwardSteps(), &v.Step)
	if err == nil {
		v.Phase = moved
		if err = v.save(v.Files); err == nil {
			v.say("\n%s", v.status())
			return nil
		}
	}
	if v.Step == "" {
		// A save can fail after its rename.
		return errors.Join(fmt.Errorf("nothing was changed: %w", err), v.Files.Write(journalFile, nil))
	}
	v.say("\nThe move has failed, and the node is being put back: %v", err)
	v.Phase = undoing
	if backErr := v.goBack(ctx); backErr != nil {
		return fmt.Errorf("the move failed: %w; and %w", err, backErr)
	}
	return fmt.Errorf("the move failed, and the node is back on %s: %w", v.From, err)
}

func (v *move) goBack(ctx context.Context) error {
	// To stop here would leave the node with no kubelet. A second signal still ends the process.
	err := v.runSteps(context.WithoutCancel(ctx), "back ", v.backSteps(), &v.BackStep)
	// The last wait changes nothing. If it kept the journal, a pod that never starts would bar any further move.
	if err == nil || v.BackStep == waitForPods {
		if removeErr := v.Files.Write(journalFile, nil); removeErr != nil {
			return errors.Join(err, removeErr)
		}
		if err != nil {
			return fmt.Errorf("the node is back on %s, but not all of it runs: %w", v.From, err)
		}
		v.say("\nThis node is back on %s.", v.From)
		return nil
	}
	return fmt.Errorf("the way back stopped, and kubelet may stay off until you fix this and run criserver migrate --rollback: %w", err)
}

// detail prints a line below a step's title.
func (m *Mover) detail(format string, args ...any) { m.say("    "+format, args...) }

// systemctl does nothing if there are no units.
func (m *Mover) systemctl(ctx context.Context, verb string, units ...string) error {
	if len(units) == 0 {
		return nil
	}
	args := []string{verb}
	if verb == "enable" || verb == "disable" {
		// Each caller reloads once, after its other changes.
		args = append(args, "--no-reload")
	}
	ctx, cancel := m.bounded(ctx)
	defer cancel()
	return m.Systemd.Do(ctx, append(args, units...)...)
}

func (m *Mover) reloadUnits(ctx context.Context) error {
	ctx, cancel := m.bounded(ctx)
	defer cancel()
	return m.Systemd.Do(ctx, "daemon-reload")
}

func (m *Mover) bounded(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeoutCause(ctx, m.Timeout, fmt.Errorf("gave up after %s (--timeout)", m.Timeout))
}

// await repeats a check until it passes. After the timeout it returns the check's last complaint.
func (m *Mover) await(ctx context.Context, check func(context.Context) error) error {
	ctx, cancel := m.bounded(ctx)
	defer cancel()
	var last error
	for {
		err := check(ctx)
		if err == nil {
			return nil
		}
		// A check that the deadline cut short knows less than the one before.
		if last == nil || ctx.Err() == nil {
			last = err
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("%w: %w", context.Cause(ctx), last)
		case <-time.After(pollInterval):
		}
	}
}

// ask makes calls on a new connection, which has no backoff left over from a time when the server was away.
func (m *Mover) ask(endpoint string, calls func(pods.Server) error) error {
	server, err := m.Dial(config.SocketPath(endpoint))
	if err != nil {
		return err
	}
	defer server.Close()
	return calls(server)
}

// listPods waits for a server that is still starting.
func (m *Mover) listPods(ctx context.Context, endpoint string) (list []*pods.Pod, err error) {
	err = m.await(ctx, func(ctx context.Context) error {
		return m.ask(endpoint, func(server pods.Server) (err error) {
			list, err = server.List(ctx)
			return err
		})
	})
	return list, err
}

// settings are those of the server that the move starts.
func (v *move) settings() (*config.Config, error) {
	content, err := v.Files.Read(v.SettingsFiles[0].Path)
	if err != nil {
		return nil, err
	}
	// The way back may already have restored the file.
	if content == nil || sameData(content, v.SettingsFiles[0].Former) {
		content = v.SettingsFiles[0].New
	}
	return v.Criserver.Settings(content.Data)
}
