package migrate

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/cmd/criserver/internal/convert"
	"github.com/criserver/criserver/cmd/criserver/internal/migrate/kubelet"
	"github.com/criserver/criserver/cmd/criserver/internal/migrate/node"
	"github.com/criserver/criserver/cmd/criserver/internal/migrate/pods"
	"github.com/criserver/criserver/internal/config"
)

// server is a running CRI server.
type server struct {
	kind    oldServer
	version string
	process node.Process
}

func (m *Mover) findProcesses(names ...string) ([]node.Process, error) {
	all, err := m.Processes.All()
	return slices.DeleteFunc(all, func(p node.Process) bool { return !slices.Contains(names, p.Name()) }), err
}

// findKubelet returns nil if no process is one.
func (m *Mover) findKubelet() (*kubelet.Kubelet, node.Process, error) {
	found, err := m.findProcesses("kubelet")
	if err != nil || len(found) == 0 {
		return nil, node.Process{}, err
	}
	// Between its fork and its exec, a child has its parent's command line.
	if other := slices.IndexFunc(found, func(p node.Process) bool { return !slices.Equal(p.Args, found[0].Args) }); other >= 0 {
		return nil, node.Process{}, fmt.Errorf("two kubelets run, processes %d and %d (stop one)", found[0].PID, found[other].PID)
	}
	process := slices.MinFunc(found, func(a, b node.Process) int { return cmp.Compare(a.PID, b.PID) })
	k, err := kubelet.Read(m.Files, process)
	return k, process, err
}

// findK3s returns the process that has kubelet built in, and the endpoint that it gives that.
func (m *Mover) findK3s() (process node.Process, endpoint string, err error) {
	all, err := m.findProcesses("k3s", "k3s-server", "k3s-agent")
	index := slices.IndexFunc(all, func(p node.Process) bool {
		return p.Name() != "k3s" || slices.ContainsFunc(strings.Fields(strings.Join(p.Args, " ")), func(word string) bool { return word == "server" || word == "agent" })
	})
	if index < 0 {
		return node.Process{}, "", err
	}
	endpoint, _ = all[index].Flag("container-runtime-endpoint")
	return all[index], endpoint, nil
}

// guessEndpoint is for a node whose kubelet cannot be asked. It returns the one usual socket on which CRI is served.
func (m *Mover) guessEndpoint(ctx context.Context) (string, error) {
	usual := []string{
		"unix://" + k3sDirectory + "cri-dockerd/cri-dockerd.sock", "unix://" + k3sDirectory + "containerd/containerd.sock",
		config.Default().Endpoint, config.Default().CRIDockerdEndpoint, kubelet.DefaultEndpoint,
	}
	// Under Docker the plugin is often on and unused, so a server with pods beats one without.
	var idle string
	for _, endpoint := range usual {
		var all []*pods.Pod
		if err := m.ask(endpoint, func(s pods.Server) (err error) {
			all, err = s.List(ctx)
			return err
		}); err != nil {
			continue
		}
		if len(all) > 0 {
			return endpoint, nil
		}
		idle = cmp.Or(idle, endpoint)
	}
	if idle == "" {
		return "", errors.New("no kubelet runs, and no CRI server answers on a usual socket " +
			"(start kubelet; or, to see only the settings for a containerd configuration, name it with --containerd-config)")
	}
	return idle, nil
}

// findServer returns [errMoved] for criserver.
func (m *Mover) findServer(ctx context.Context, endpoint string) (*server, error) {
	ctx, cancel := m.bounded(ctx)
	defer cancel()
	if strings.Contains(config.SocketPath(endpoint), "://") {
		return nil, fmt.Errorf("kubelet's endpoint %s is not a local socket, so its server cannot be found (give it a unix:// one first)", endpoint)
	}
	// The call comes first, since it starts a server that is socket-activated.
	var version *runtimeapi.VersionResponse
	if err := m.ask(endpoint, func(s pods.Server) (err error) {
		version, err = s.Version(ctx, &runtimeapi.VersionRequest{})
		return err
	}); err != nil {
		return nil, fmt.Errorf("kubelet's CRI server does not answer at %s (start it, since only it can hand its pods over): %w", endpoint, err)
	}
	process, err := m.findListener(ctx, endpoint)
	if err != nil {
		return nil, err
	}
	// criserver gives its daemon's name as its own.
	if process.Name() == "criserver" {
		return nil, errMoved
	}
	kind, known := map[string]oldServer{config.Docker: criDockerd, config.Containerd: plugin}[version.GetRuntimeName()]
	if !known {
		return nil, fmt.Errorf("kubelet's CRI server at %s is %s, and only cri-dockerd and containerd can be left this way (drain the node, remove its pods, and follow docs/install.md)",
			endpoint, version.GetRuntimeName())
	}
	return &server{kind: kind, version: version.GetRuntimeVersion(), process: process}, nil
}

// findListener returns the process that serves a socket.
func (m *Mover) findListener(ctx context.Context, endpoint string) (node.Process, error) {
	socket := config.SocketPath(endpoint)
	pid, err := m.Processes.Listener(ctx, socket)
	if err != nil {
		return node.Process{}, err
	}
	if pid == 1 && m.Systemd.Running() {
		service, err := m.Systemd.Activated(ctx, socket)
		if err != nil {
			return node.Process{}, err
		} else if service == "" {
			return node.Process{}, fmt.Errorf("systemd listens on %s, but systemctl list-sockets names no service for it (give kubelet the path that it shows)", socket)
		}
		unit, err := m.Systemd.Show(ctx, service)
		if err != nil {
			return node.Process{}, err
		}
		pid = unit.MainPID
	}
	all, err := m.Processes.All()
	if err != nil {
		return node.Process{}, err
	}
	index := slices.IndexFunc(all, func(p node.Process) bool { return p.PID == pid })
	if index < 0 {
		return node.Process{}, fmt.Errorf("the process that listens on %s cannot be seen (run this on the node itself, and not in a container)", socket)
	}
	return all[index], nil
}

// ownUnit returns the service that runs a process and nothing greater, or nil.
func (m *Mover) ownUnit(ctx context.Context, process node.Process) (*node.Unit, error) {
	if !m.Systemd.Running() {
		return nil, nil
	}
	// kubelet leaves its unit's cgroup if it has --kubelet-cgroups.
	for _, name := range []string{process.Service, process.Name() + ".service"} {
		if name == "" {
			continue
		}
		unit, err := m.Systemd.Show(ctx, name)
		if err != nil {
			return nil, err
		}
		// Under a script that does not exec it, the process is not the main one.
		if unit.MainPID == process.PID || name == process.Service && strings.Contains(name, strings.TrimSuffix(process.Name(), "d")) {
			return &unit, nil
		}
	}
	return nil, nil
}

// k3sDirectory holds the sockets of k3s and RKE2.
const k3sDirectory = "/run/k3s/"

func (m *Mover) asContainerd(process node.Process, endpoint string) convert.Containerd {
	from := convert.Containerd{Binary: process.Binary, ConfigFile: process.PathFlag("", "config", "c"), Address: process.PathFlag("", "address", "a")}
	// k3s wipes the command line of its containerd.
	if socket := config.SocketPath(endpoint); from.ConfigFile == "" && strings.HasPrefix(socket, k3sDirectory) {
		if found, _ := m.Files.Glob("/var/lib/rancher/*/agent/etc/containerd/config.toml"); len(found) > 0 {
			from.ConfigFile, from.Address = found[0], socket
		}
	}
	return from
}
