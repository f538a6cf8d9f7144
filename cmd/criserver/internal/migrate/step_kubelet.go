package migrate

import (
	"context"
	"fmt"
	"path/filepath"

	"github.com/criserver/criserver/cmd/criserver/internal/migrate/node"
)

// holdFile is the drop-in that keeps a unit from starting. It is in /etc, so that it outlasts a reboot, and it sorts
// last, because an empty assignment in a later drop-in would cancel it.
func holdFile(unit string) string {
	return filepath.Join(node.UnitDirectory, unit+".d", "zz-criserver-migrate.conf")
}

// hold writes a drop-in whose test fails for as long as that file exists. The test is Assert or Condition.
func (v *move) hold(unit, test, why string) error {
	text := fmt.Sprintf("# %s\n[Unit]\n%sPathExists=!%s\n", why, test, holdFile(unit))
	return v.Files.Write(holdFile(unit), &node.Content{Data: []byte(text), Mode: 0o644})
}

func (v *move) stopKubelet(ctx context.Context) error {
	// An assertion fails loudly, so whoever tries to start kubelet learns why it does not.
	const why = "kubelet could start pods twice during a move. Finish that with criserver migrate --apply or --rollback."
	if err := v.hold(v.Kubelet.Unit, "Assert", why); err != nil {
		return err
	}
	if err := v.reloadUnits(ctx); err != nil {
		return err
	}
	if err := v.systemctl(ctx, "stop", v.Kubelet.Unit); err != nil {
		return err
	}
	return v.awaitNoProcess(ctx, "kubelet")
}

// awaitNoProcess finds a program that its unit has left running, or that was started by hand.
func (v *move) awaitNoProcess(ctx context.Context, name string) error {
	return v.await(ctx, func(context.Context) error {
		found, err := v.findProcesses(name)
		if len(found) > 0 {
			return fmt.Errorf("%s still runs, as process %d (end it)", name, found[0].PID)
		}
		return err
	})
}

func (v *move) pointKubelet(ctx context.Context) error {
	if err := v.write(v.KubeletFiles); err != nil {
		return err
	}
	// kubelet may start the moment that its hold is gone, and must have the new command line by then.
	return v.reloadUnits(ctx)
}

func (v *move) pointKubeletBack(ctx context.Context) error {
	if err := v.restoreKubeletFiles(); err != nil {
		return err
	}
	return v.reloadUnits(ctx)
}

func (v *move) startKubelet(ctx context.Context) error {
	if err := v.Files.Write(holdFile(v.Kubelet.Unit), nil); err != nil {
		return err
	}
	if err := v.reloadUnits(ctx); err != nil {
		return err
	}
	return v.systemctl(ctx, "start", v.Kubelet.Unit)
}
