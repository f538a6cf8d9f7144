package migrate

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/cmd/criserver/internal/convert"
	"github.com/criserver/criserver/cmd/criserver/internal/migrate/kubelet"
	"github.com/criserver/criserver/cmd/criserver/internal/migrate/node"
	"github.com/criserver/criserver/cmd/criserver/internal/migrate/pods"
	"github.com/criserver/criserver/internal/config"
)

// plan is a journal that has not begun, and what the operator should know of it.
type plan struct {
	*journal
	server *server
	// kubelet is nil if it is no process of its own. kubeletProcess then has it built in, or has no PID.
	kubelet        *kubelet.Kubelet
	kubeletProcess node.Process
	// containerd has no PID unless its plugin is to be turned off.
	containerd node.Process

	converted *convert.Result
	settings  *config.Config
	pods      []*pods.Pod
	// refused has, by UID, why a pod cannot be adopted.
	refused map[string]error
	notes   []string
	// obstacles keep --apply from moving this node. byHand is set if an operator still can.
	obstacles []string
	byHand    bool
}

func (p *plan) note(format string, args ...any) {
	p.notes = append(p.notes, fmt.Sprintf(format, args...))
}

func (p *plan) obstacle(format string, args ...any) {
	p.obstacles = append(p.obstacles, fmt.Sprintf(format, args...))
}

// onlyByHand is an obstacle that belongs to the kind of node, and has no fix.
func (p *plan) onlyByHand(format string, args ...any) {
	if !p.byHand {
		p.obstacle(format+" (follow the plan's steps by hand)", args...)
	}
	p.byHand = true
}

func (m *Mover) plan(ctx context.Context) (*plan, error) {
	p := &plan{journal: &journal{Version: journalVersion, Phase: moving}}
	if !m.Systemd.Running() {
		p.onlyByHand("systemd does not manage it")
	}
	for _, part := range []func(context.Context, *plan) error{m.planServer, m.planSettings, m.planPods, m.planPlugin, m.planUnits} {
		ctx, cancel := m.bounded(ctx)
		err := part(ctx, p)
		cancel()
		if err != nil {
			return nil, err
		}
	}
	return p, nil
}

func (m *Mover) planServer(ctx context.Context, p *plan) (err error) {
	if p.kubelet, p.kubeletProcess, err = m.findKubelet(); err != nil {
		return err
	}
	if p.kubelet != nil {
		p.OldEndpoint, p.Kubelet.Directory = p.kubelet.Endpoint, p.kubelet.Directory
	} else if p.kubeletProcess, p.OldEndpoint, err = m.findK3s(); err != nil {
		return err
	}
	if p.OldEndpoint == "" {
		if p.OldEndpoint, err = m.guessEndpoint(ctx); err != nil {
			return err
		}
	}
	if p.server, err = m.findServer(ctx, p.OldEndpoint); err != nil {
		return err
	}
	p.From, p.Backend = p.server.kind, cmp.Or(m.Backend, config.Containerd)
	if p.From == criDockerd {
		p.Backend = cmp.Or(m.Backend, config.Docker)
	}
	p.NoNetwork = m.condition(ctx, p.OldEndpoint, runtimeapi.NetworkReady) != nil
	return nil
}

func (m *Mover) planSettings(ctx context.Context, p *plan) (err error) {
	if p.converted, err = m.convertSettings(ctx, p); err != nil {
		return err
	}
	if p.SettingsFiles, err = m.planChanges(p.converted.Files); err != nil {
		return err
	}
	for _, file := range p.SettingsFiles {
		if file.Former != nil && !sameData(file.Former, file.New) {
			p.note("%s exists, and is replaced; --rollback brings it back. Put settings of your own in config.d, where they stay and win.", file.Path)
		}
	}
	if p.settings, err = m.Criserver.Settings(p.converted.Files[0].Content); err != nil {
		return fmt.Errorf("criserver would not start with the new %s and its drop-ins: %w", config.DefaultFile, err)
	}
	if p.settings.Backend != p.Backend {
		p.obstacle("a file in config.d sets backend: %s, and this move is to %s (remove that line, or add --backend=%[1]s)", p.settings.Backend, p.Backend)
	}
	p.Adopt, p.Endpoint = p.From == criDockerd && p.settings.AdoptPods, p.settings.Endpoint
	if p.Endpoint == config.Inherited {
		p.Endpoint = config.Default().Endpoint
	}
	if node.SameSocket(p.Endpoint, p.OldEndpoint) {
		p.obstacle("a file in config.d gives criserver the old server's socket, %s (remove its container-runtime-endpoint)", p.Endpoint)
	}
	return nil
}

func (m *Mover) convertSettings(ctx context.Context, p *plan) (*convert.Result, error) {
	process, target := p.server.process, convert.Target{Backend: p.Backend, ConfigFile: config.DefaultFile}
	if p.From == plugin {
		return m.Criserver.FromContainerd(ctx, m.asContainerd(process, p.OldEndpoint), target)
	}
	err := m.ask(p.OldEndpoint, func(server pods.Server) (err error) {
		target.CgroupDriver, err = server.CgroupDriver(ctx)
		return err
	})
	if err != nil {
		return nil, err
	}
	if process.PID == p.kubeletProcess.PID {
		p.note("cri-dockerd is built into %s, so its settings cannot be read: compare the CNI directories and the pause image.", process.Name())
		return m.Criserver.FromCRIDockerd(nil, target)
	}
	defaults, err := m.Criserver.CRIDockerdDefaults(ctx, process.Binary)
	if err != nil {
		return nil, err
	}
	return m.Criserver.FromCRIDockerd(slices.Concat(defaults, process.Args[1:]), target)
}

func (m *Mover) planPods(ctx context.Context, p *plan) (err error) {
	if p.pods, err = m.listPods(ctx, p.OldEndpoint); err != nil {
		return err
	}
	if p.Adopt {
		if p.refused, err = m.refusedPods(ctx, p.settings, p.pods); err != nil {
			return err
		}
	}
	if slices.ContainsFunc(p.pods, func(pod *pods.Pod) bool { return p.stops(pod) && len(pod.Running()) > 0 }) {
		p.note("A pod that is stopped gets its stop signal and grace period. Its preStop hooks do not run, its sidecars stop with its other containers, " +
			"no disruption budget is asked, and with restartPolicy: Never it may end as failed. Drain the node first if that matters.")
	}
	return nil
}

// stops reports whether the move stops a pod.
func (p *plan) stops(pod *pods.Pod) bool { return !p.Adopt || p.refused[pod.UID] != nil }

// planPlugin turns the plugin off on the containerd that the node leaves, or that it moves to.
func (m *Mover) planPlugin(ctx context.Context, p *plan) (err error) {
	process, endpoint := p.server.process, p.OldEndpoint
	switch {
	case p.From == plugin:
	case p.Backend == config.Docker:
		return nil
	default:
		endpoint = p.settings.ContainerdEndpoint
		if process, err = m.findListener(ctx, endpoint); err != nil {
			p.obstacle("containerd is not at %s (start it, or set containerd-endpoint in config.d): %v", endpoint, err)
			return nil
		}
	}
	files, err := m.Criserver.DisablePlugin(ctx, m.asContainerd(process, endpoint))
	if err != nil {
		return err
	}
	if len(files) > 0 {
		p.containerd = process
	}
	p.PluginFiles, err = m.planChanges(files)
	return err
}
