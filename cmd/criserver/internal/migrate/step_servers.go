package migrate

import (
	"context"
	"fmt"
	"slices"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/cmd/criserver/internal/migrate/pods"
)

var criserverUnits = []string{"criserver.socket", "criserver.service"}

func (v *move) writeSettings(ctx context.Context) error {
	// One that was started too early has no pods, and would keep its former settings.
	if err := v.systemctl(ctx, "stop", criserverUnits...); err != nil {
		return err
	}
	if err := v.write(v.SettingsFiles); err != nil {
		return err
	}
	return v.reloadForProxy(ctx)
}

// reloadForProxy has systemd read or forget the one file of the settings that is its own.
func (v *move) reloadForProxy(ctx context.Context) error {
	if !slices.Contains(paths(v.SettingsFiles), proxyDropIn) {
		return nil
	}
	return v.reloadUnits(ctx)
}

func (v *move) restoreSettings(ctx context.Context) error {
	// If it was enabled before the move, a reboot has started it with the move's settings, and it may have adopted pods.
	if err := v.stopAndForget(ctx); err != nil {
		return err
	}
	if err := v.restore(v.SettingsFiles, v.keepCopy); err != nil {
		return err
	}
	if err := v.reloadForProxy(ctx); err != nil {
		return err
	}
	return v.systemctl(ctx, "start", unitNames(v.CriserverUnits, wasActive)...)
}

func (v *move) stopCRIDockerd(ctx context.Context) error {
	// Disabling is not enough: kubelet's unit may pull these in, and an upgrade of their package starts them.
	// A failed condition skips a unit, and unlike a mask it does not fail a kubelet that requires that unit.
	const why = "This node uses criserver, whose pods cri-dockerd cannot manage. Return with criserver migrate --rollback."
	for _, unit := range v.OldUnits {
		if err := v.hold(unit.Name, "Condition", why); err != nil {
			return err
		}
	}
	if err := v.systemctl(ctx, "disable", unitNames(v.OldUnits, wasEnabled)...); err != nil {
		return err
	}
	if err := v.reloadUnits(ctx); err != nil {
		return err
	}
	if err := v.systemctl(ctx, "stop", unitNames(v.OldUnits, every)...); err != nil {
		return err
	}
	return v.awaitNoProcess(ctx, string(criDockerd))
}

func (v *move) disablePlugin(ctx context.Context) error {
	if err := v.write(v.PluginFiles); err != nil {
		return err
	}
	return v.systemctl(ctx, "restart", v.ContainerdUnit)
}

func (v *move) startCriserver(ctx context.Context) error {
	if err := v.systemctl(ctx, "enable", criserverUnits...); err != nil {
		return err
	}
	if err := v.reloadUnits(ctx); err != nil {
		return err
	}
	if err := v.systemctl(ctx, "start", criserverUnits...); err != nil {
		return err
	}
	return v.awaitReady(ctx, v.Endpoint)
}

func (v *move) stopCriserver(ctx context.Context) error {
	// Disabling the service also disables the socket.
	if err := v.systemctl(ctx, "disable", unitNames(v.CriserverUnits, wasDisabled)...); err != nil {
		return err
	}
	if err := v.systemctl(ctx, "enable", unitNames(v.CriserverUnits, wasEnabled)...); err != nil {
		return err
	}
	return v.stopAndForget(ctx)
}

// stopAndForget leaves criserver with no claim to cri-dockerd's pods.
func (v *move) stopAndForget(ctx context.Context) error {
	if err := v.systemctl(ctx, "stop", criserverUnits...); err != nil || !v.Adopt || !v.began(stopKubelet) {
		return err
	}
	settings, err := v.settings()
	if err != nil {
		return err
	}
	return v.Criserver.ForgetAdopted(settings)
}

func (v *move) startOldServer(ctx context.Context) error {
	if slices.ContainsFunc(v.PluginFiles, func(c change) bool { return c.Begun }) {
		if err := v.restore(v.PluginFiles, v.keepCopy); err != nil {
			return err
		}
		if err := v.systemctl(ctx, "restart", v.ContainerdUnit); err != nil {
			return err
		}
	}
	if v.began(stopCRIDockerd) {
		for _, unit := range v.OldUnits {
			if err := v.Files.Write(holdFile(unit.Name), nil); err != nil {
				return err
			}
		}
		if err := v.systemctl(ctx, "enable", unitNames(v.OldUnits, wasEnabled)...); err != nil {
			return err
		}
		if err := v.reloadUnits(ctx); err != nil {
			return err
		}
	}
	// cri-dockerd's unit allows three starts a minute. This fails only for a unit that has none to forget.
	_ = v.systemctl(ctx, "reset-failed", unitNames(v.OldUnits, every)...)
	if err := v.ensureOldServer(ctx); err != nil {
		return err
	}
	return v.awaitReady(ctx, v.OldEndpoint)
}

// ensureOldServer is for after a reboot, which leaves a server off if only kubelet's unit pulls it in.
func (v *move) ensureOldServer(ctx context.Context) error {
	return v.systemctl(ctx, "start", unitNames(v.OldUnits, wasActive)...)
}

func (v *move) awaitReady(ctx context.Context, endpoint string) error {
	return v.await(ctx, func(ctx context.Context) error { return v.condition(ctx, endpoint, runtimeapi.RuntimeReady) })
}

// condition returns why one of a server's conditions is not true.
func (m *Mover) condition(ctx context.Context, endpoint, name string) error {
	return m.ask(endpoint, func(server pods.Server) error {
		response, err := server.Status(ctx, &runtimeapi.StatusRequest{})
		if err != nil {
			return fmt.Errorf("%s does not answer: %w", endpoint, err)
		}
		for _, condition := range response.GetStatus().GetConditions() {
			if condition.GetType() == name && !condition.GetStatus() {
				return fmt.Errorf("%s is not ready: %s", endpoint, condition.GetMessage())
			}
		}
		return nil
	})
}

// checkWayBack finds, while kubelet still runs, what would stop a rollback halfway.
func (v *move) checkWayBack(ctx context.Context) error {
	for _, old := range v.OldUnits {
		if unit, err := v.Systemd.Show(ctx, old.Name); err != nil {
			return err
		} else if !unit.Loaded {
			return fmt.Errorf("%s is missing or masked (install %s again)", old.Name, string(v.From))
		}
	}
	if _, err := v.listOurPods(ctx); err != nil {
		return fmt.Errorf("only criserver can stop its pods and free their addresses, so it must run (see journalctl -u criserver): %w", err)
	}
	return nil
}
