package migrate

import (
	"context"
	"maps"
	"slices"

	"github.com/criserver/criserver/cmd/criserver/internal/migrate/kubelet"
	"github.com/criserver/criserver/cmd/criserver/internal/migrate/node"
	"github.com/criserver/criserver/cmd/criserver/internal/migrate/pods"
)

func (m *Mover) planUnits(ctx context.Context, p *plan) error {
	for _, part := range []func(context.Context, *plan) error{m.planOldUnits, m.planKubelet, m.planContainerdUnit, m.planCriserverUnits} {
		if err := part(ctx, p); err != nil {
			return err
		}
	}
	return nil
}

func stateOf(unit node.Unit) unitState {
	return unitState{Name: unit.Name, Enabled: unit.Enabled, Active: unit.Active}
}

func (m *Mover) planOldUnits(ctx context.Context, p *plan) error {
	service, err := m.ownUnit(ctx, p.server.process)
	if err != nil {
		return err
	}
	if service == nil || p.server.process.PID == p.kubeletProcess.PID {
		p.onlyByHand("%s is not a systemd service of its own", string(p.From))
		return nil
	}
	for _, name := range append(slices.Clone(service.Sockets), service.Name) {
		unit, err := m.Systemd.Show(ctx, name)
		if err != nil {
			return err
		}
		// Disabling would delete a linked unit. Its hold is enough to keep it off.
		unit.Enabled = unit.Enabled && !unit.Linked
		p.OldUnits = append(p.OldUnits, stateOf(unit))
	}
	return nil
}

func (m *Mover) planKubelet(ctx context.Context, p *plan) error {
	if p.kubelet == nil {
		if p.kubeletProcess.PID == 0 && !p.byHand {
			p.obstacle("kubelet does not run, so its settings cannot be read (start it)")
		}
		p.onlyByHand("kubelet is not a process of its own")
		return nil
	}
	if err := p.kubelet.CheckImageService(); err != nil {
		p.obstacle("%v", err)
	}
	unit, err := m.ownUnit(ctx, p.kubeletProcess)
	if err != nil {
		return err
	} else if unit == nil {
		p.onlyByHand("kubelet is not a systemd service of its own")
		return nil
	}
	p.Kubelet.Unit = unit.Name
	for _, old := range p.OldUnits {
		switch {
		case p.From != criDockerd:
		case slices.Contains(unit.Needs, old.Name):
			p.obstacle("%s has BindsTo= or Requisite= on %s, and could not run without it (remove that from %s)", unit.Name, old.Name, list(unit.Files))
		case slices.Contains(unit.Requires, old.Name):
			p.note("%s has Requires=%s. That unit is skipped from now on, so kubelet starts; remove the line before you uninstall cri-dockerd.", unit.Name, old.Name)
		}
	}
	redirection, err := p.kubelet.Redirect(m.Files, *unit, p.Endpoint)
	if err != nil {
		p.obstacle("%v", err)
		return nil
	}
	p.Kubelet.Sources = redirection.Sources
	for _, path := range slices.Sorted(maps.Keys(redirection.Edits)) {
		c, err := m.planChange(path, redirection.Edits[path])
		if err != nil {
			return err
		}
		p.KubeletFiles = append(p.KubeletFiles, c)
	}
	if redirection.Edits[kubelet.CrictlFile] == nil {
		p.note("%s does not name the old endpoint, and is left alone. crictl needs runtime-endpoint: %s there.", kubelet.CrictlFile, p.Endpoint)
	}
	return nil
}

func (m *Mover) planContainerdUnit(ctx context.Context, p *plan) error {
	if len(p.PluginFiles) == 0 {
		return nil
	}
	unit, err := m.ownUnit(ctx, p.containerd)
	if err != nil {
		return err
	} else if unit == nil {
		p.onlyByHand("containerd is not a systemd service of its own")
		return nil
	}
	p.ContainerdUnit = unit.Name
	if others := slices.DeleteFunc(unit.Dependents, func(name string) bool { return name == p.Kubelet.Unit }); len(others) > 0 {
		p.note("The restart of %s also restarts %s, if that runs.", unit.Name, list(others))
	}
	return nil
}

func (m *Mover) planCriserverUnits(ctx context.Context, p *plan) error {
	if !m.Systemd.Running() {
		return nil
	}
	for _, name := range criserverUnits {
		unit, err := m.Systemd.Show(ctx, name)
		if err != nil {
			return err
		} else if !unit.Loaded {
			p.obstacle("%s is missing or masked (install criserver's package, or run systemctl daemon-reload after make install)", name)
			return nil
		}
		p.CriserverUnits = append(p.CriserverUnits, stateOf(unit))
		if unit.MainPID == 0 {
			continue
		}
		// One that cannot list has no daemon, or is held by its guard.
		_ = m.ask(p.Endpoint, func(server pods.Server) error {
			own, err := server.List(ctx)
			if len(own) > 0 {
				p.obstacle("criserver already has pods, such as %s, which kubelet would remove (remove them first)", own[0].Name)
			}
			return err
		})
	}
	return nil
}
