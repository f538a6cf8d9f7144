// Package nri tells Node Resource Interface plugins of each step in a pod's life, and applies their adjustments.
package nri

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/containerd/nri/pkg/adaptation"
	"github.com/containerd/nri/pkg/api"
	"github.com/sirupsen/logrus"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/proto/statev1"
)

// requestLimit is how long a plugin may take before it is dropped. The library's 2 s is too short
// for a plugin that synchronizes with a full node.
const requestLimit = 10 * time.Second

// Host is the runtime that the plugins work on.
type Host interface {
	// Snapshot returns everything that plugins have been told of.
	Snapshot() ([]*statev1.Pod, []*statev1.Container)
	Update(ctx context.Context, update Update) error
}

// Update is a plugin's change to a container's resources. Zero fields stay as they are.
type Update struct {
	ContainerID string
	Resources   *runtimeapi.LinuxContainerResources
	MayFail     bool
}

// Plugins are the connected plugins. A nil *Plugins has none, and every hook does nothing.
type Plugins struct {
	socket, version string
	cdiSpecDirs     []string
	host            Host
	started         atomic.Pointer[adaptation.Adaptation]
}

// New returns plugins that can connect once Start is called.
func New(socket, version string, cdiSpecDirs []string, host Host) *Plugins {
	return &Plugins{socket: socket, version: version, cdiSpecDirs: cdiSpecDirs, host: host}
}

// Start launches the installed plugins and listens for others, unless it has done so already.
func (p *Plugins) Start() error {
	if p == nil || p.started.Load() != nil {
		return nil
	}
	adaptation.SetPluginRequestTimeout(requestLimit)
	nri, err := adaptation.New("criserver", p.version, p.synchronize, p.update, adaptation.WithSocketPath(p.socket))
	if err == nil {
		err = nri.Start()
	}
	if err != nil {
		return fmt.Errorf("start NRI on %s: %w", p.socket, err)
	}
	p.started.Store(nri)
	return nil
}

// Stop disconnects the plugins.
func (p *Plugins) Stop() {
	if nri := p.running(); nri != nil {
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
		containers = append(containers, containerOf(record))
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
