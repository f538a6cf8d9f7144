// Package nri tells Node Resource Interface plugins of each step in a pod's life, and applies their adjustments.
package nri

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/containerd/nri/pkg/adaptation"
	"github.com/containerd/nri/pkg/api"
	specs "github.com/opencontainers/runtime-spec/specs-go"
	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/proto/statev1"
)

// requestLimit is how long a plugin may take before it is dropped. The library's 2 s is too short
// for a plugin that synchronizes with a full node.
const requestLimit = 10 * time.Second

// claimEvery is how soon a socket that has become free is taken, while no call asks for it.
const claimEvery = time.Second

// Host is the runtime that the plugins work on.
type Host interface {
	// Snapshot returns everything that plugins have been told of.
	Snapshot() ([]*statev1.Pod, []*statev1.Container)
	Update(ctx context.Context, update Update) error
	// Process asks the daemon for the process in a container's spec.
	Process(ctx context.Context, record *statev1.Container) (*specs.Process, error)
}

// Update is a plugin's change to a container's resources. Zero fields stay as they are.
type Update struct {
	ContainerID string
	Resources   *runtimeapi.LinuxContainerResources
	MayFail     bool
}

// Plugins are the connected plugins. A nil *Plugins has none, and every hook does nothing.
type Plugins struct {
	socket      socket
	version     string
	cdiSpecDirs []string
	host        Host
	started     atomic.Pointer[adaptation.Adaptation]
	stopped     chan struct{}
	// processes holds a process for each container's key.
	processes sync.Map
}

// New returns plugins that can connect once Start is called.
func New(socketPath, version string, cdiSpecDirs []string, host Host) *Plugins {
	return &Plugins{socket: socket{path: socketPath}, version: version, cdiSpecDirs: cdiSpecDirs, host: host, stopped: make(chan struct{})}
}

// Start launches the installed plugins and listens for others, unless it has done so already. If another
// server has the socket, it is taken once it is free, and Reachable fails until then.
func (p *Plugins) Start() error {
	if p == nil || p.started.Load() != nil {
		return nil
	}
	nri, err := p.startLibrary()
	if err != nil {
		return fmt.Errorf("start NRI on %s: %w", p.socket.path, err)
	}
	p.started.Store(nri)
	_ = p.socket.claim() // It logs its failure.
	go p.keepSocket()
	return nil
}

// startLibrary leaves the library's socket without a name, so that no one else can reach, replace or remove it.
func (p *Plugins) startLibrary() (*adaptation.Adaptation, error) {
	parent := filepath.Dir(p.socket.path)
	if err := os.MkdirAll(parent, 0o700); err != nil {
		return nil, err
	}
	dir, err := os.MkdirTemp(parent, ".")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir)
	path := filepath.Join(dir, "s")
	adaptation.SetPluginRequestTimeout(requestLimit)
	nri, err := adaptation.New("criserver", p.version, p.synchronize, p.update, adaptation.WithSocketPath(path))
	if err != nil {
		return nil, err
	}
	if err := nri.Start(); err != nil {
		return nil, err
	}
	if p.socket.library, err = os.OpenFile(path, unix.O_PATH, 0); err != nil {
		nri.Stop()
		return nil, err
	}
	return nri, nil
}

func (p *Plugins) keepSocket() {
	for {
		select {
		case <-p.stopped:
			return
		case <-time.After(claimEvery):
			_ = p.socket.claim()
		}
	}
}

// Reachable says why plugins cannot connect. Pods still run then, as they do in NRI whenever a plugin is away.
func (p *Plugins) Reachable() error {
	if !p.Running() {
		return nil
	}
	return p.socket.claim()
}

// Stop ends the launched plugins, and gives the socket up.
func (p *Plugins) Stop() {
	if nri := p.running(); nri != nil {
		close(p.stopped)
		p.socket.close()
		nri.Stop()
	}
}

// Running reports whether plugins can be told anything yet.
func (p *Plugins) Running() bool { return p.running() != nil }

func (p *Plugins) running() *adaptation.Adaptation {
	if p == nil {
		return nil
	}
	return p.started.Load()
}

// call runs a hook while no plugin is joining, so that each plugin either gets the event or sees its result.
func (p *Plugins) call(event string, hook func(*adaptation.Adaptation) error) error {
	nri := p.running()
	if nri == nil {
		return nil
	}
	defer nri.BlockPluginSync().Unblock()
	if err := hook(nri); err != nil {
		return fmt.Errorf("an NRI plugin refused %s: %w", event, err)
	}
	return nil
}

// tell is call for an event that has happened, which a plugin cannot refuse. It is told only once, so
// the end of ctx does not cut it short; requestLimit does.
func (p *Plugins) tell(ctx context.Context, event string, hook func(context.Context, *adaptation.Adaptation) error) {
	if err := p.call(event, func(nri *adaptation.Adaptation) error { return hook(context.WithoutCancel(ctx), nri) }); err != nil {
		logrus.WithError(err).Warn("Ignoring an NRI plugin's error")
	}
}

func (p *Plugins) synchronize(ctx context.Context, send adaptation.SyncCB) error {
	podRecords, containerRecords := p.host.Snapshot()
	var pods []*api.PodSandbox
	for _, record := range podRecords {
		pods = append(pods, podOf(record))
	}
	var containers []*api.Container
	for _, record := range containerRecords {
		containers = append(containers, p.describe(ctx, record))
	}
	updates, err := send(ctx, pods, containers)
	if err != nil {
		return err
	}
	// Hooks wait for this call while holding the locks that an update needs.
	go func() { _, _ = p.update(context.WithoutCancel(ctx), updates) }()
	return nil
}

// update applies the updates that a plugin asks for by itself, and returns those that failed.
func (p *Plugins) update(ctx context.Context, asked []*api.ContainerUpdate) (failed []*api.ContainerUpdate, _ error) {
	for _, wire := range asked {
		update, err := updateOf(wire)
		if err == nil {
			err = p.host.Update(ctx, update)
		}
		if err != nil {
			logrus.WithError(err).WithField("container_id", wire.GetContainerId()).Warn("Could not apply an NRI plugin's update")
			failed = append(failed, wire)
		}
	}
	return failed, nil
}
