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
	// docker is nil unless the node leaves a Docker that could be asked.
	docker *convert.Docker
	pods   []*pods.Pod
	// stopped are the pods that the move stops, in that order.
	stopped []*pods.Pod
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
	p.noteProvisioners()
	return p, nil
}

const kubeadmAnnotation = "kubeadm.alpha.kubernetes.io/cri-socket"

// noteProvisioners warns of the programs that would give kubelet its old endpoint again.
func (p *plan) noteProvisioners() {
	if p.kubelet != nil && p.kubelet.Kubeadm {
		p.note("kubeadm before 1.34 takes the endpoint from the Node at each upgrade. After the move, run: kubectl annotate --overwrite node NODE %s=%s",
			kubeadmAnnotation, p.Endpoint)
	}
	p.note("A later run of a provisioner such as Kubespray may put kubelet back on the old server, and pods would then run twice. " +
		"Change its CRI socket and its containerd template first, or run criserver migrate --rollback.")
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

func (m *Mover) planPods(ctx context.Context, p *plan) (err error) {
	if p.pods, err = m.listPods(ctx, p.OldEndpoint); err != nil {
		return err
	}
	if p.Adopt {
		if p.refused, err = m.refusedPods(ctx, p.settings, p.pods); err != nil {
			return err
		}
	}
	if err := m.ask(p.OldEndpoint, func(server pods.Server) error {
		chosen := slices.DeleteFunc(slices.Clone(p.pods), func(pod *pods.Pod) bool { return !p.stops(pod) })
		p.stopped, p.Handlers = slices.Concat(server.Waves(ctx, chosen, m.Timeout)...), server.Handlers(ctx, p.pods)
		return nil
	}); err != nil {
		return err
	}
	if slices.ContainsFunc(p.stopped, func(pod *pods.Pod) bool { return len(pod.Running()) > 0 }) {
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
