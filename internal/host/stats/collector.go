// Package stats reports what containers and pods use. Its figures come from the kernel, but for a
// container inside a sandbox, and no call waits for a disk to be measured.
//
// CPU, memory and network figures are read when they are asked for. Writable layers are counted in the
// background, within a CPU budget, and only when their container may have changed them.
package stats

import (
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/sirupsen/logrus"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/host/cgroup"
)

// DefaultDiskBudget is the share of a core that measuring writable layers may take.
const DefaultDiskBudget = 0.02

// Container is a container as the core knows it.
type Container struct {
	PodID  string
	Status *runtimeapi.ContainerStatus
	// AskSandbox is set for a running container of a sandboxed runtime. It serves where the kernel has no cgroup for it.
	AskSandbox func() (backend.Usage, error)
}

// Pod is a pod as the core knows it.
type Pod struct {
	Status *runtimeapi.PodSandboxStatus
	// Cgroup is the cgroupfs-style path of the pod's cgroup parent, if it has one.
	Cgroup string
	// NetNS is the pinned network namespace, or empty for the host's.
	NetNS      string
	Containers []Container
}

// Options configure a Collector.
type Options struct {
	// DiskBudget is a share of one core. Zero means DefaultDiskBudget.
	DiskBudget float64
}

// Collector answers for the containers that it is told to track. It is safe for concurrent use.
type Collector struct {
	diskBudget float64
	pollEvery  time.Duration
	// namespaceReads is held for reading while a thread is inside a pod's network namespace.
	namespaceReads sync.RWMutex

	mu      sync.RWMutex
	tracked map[string]tracked
}

// tracked is what is known of one container. Any part may be nil.
type tracked struct {
	// pid is zero once the container has exited.
	pid     int
	process *process
	layer   *layer
	// sandboxCPU serves a running container that has no process here.
	sandboxCPU *cpuMeter
}

// process is a running container's cgroup, and what is remembered of it between calls.
type process struct {
	group       cgroup.Group
	cpu         cpuMeter
	descriptors descriptorCount
}

// New returns a collector. Writable layers are measured only while it runs.
func New(options Options) *Collector {
	if options.DiskBudget <= 0 {
		options.DiskBudget = DefaultDiskBudget
	}
	return &Collector{diskBudget: min(options.DiskBudget, 1), pollEvery: pollEvery, tracked: map[string]tracked{}}
}

// Track says that a container runs as pid, or has exited if that is zero. An empty layerDir keeps the one given before.
func (c *Collector) Track(id string, pid int, layerDir string) {
	before := c.lookup(id)
	now := tracked{pid: pid, process: before.process, layer: before.layer}
	if pid != before.pid || now.process == nil {
		now.process = processOf(id, pid)
	}
	if pid > 0 && now.process == nil {
		now.sandboxCPU = &cpuMeter{}
	}
	if layerDir != "" && (now.layer == nil || now.layer.dir != layerDir) {
		now.layer = newLayer(layerDir)
	}
	c.mu.Lock()
	replaced := c.tracked[id].layer
	c.tracked[id] = now
	c.mu.Unlock()
	if replaced != nil && replaced != now.layer {
		replaced.drop()
	}
	if pid != before.pid && now.layer != nil {
		now.layer.markChanged(false)
	}
}

func processOf(id string, pid int) *process {
	if pid <= 0 {
		return nil
	}
	group, err := cgroup.OfProcess(pid, id)
	if err != nil {
		logrus.WithError(err).WithField("container", id).Debug("The container will have no CPU or memory figures")
		return nil
	}
	p := &process{group: group}
	if usage, err := group.CPUUsage(); err == nil {
		p.cpu.observe(time.Now(), usage)
	}
	return p
}

// Forget drops a container or a pod. On return nothing of its layer is held open.
func (c *Collector) Forget(id string) {
	c.mu.Lock()
	forgotten := c.tracked[id]
	delete(c.tracked, id)
	c.mu.Unlock()
	if forgotten.layer != nil {
		forgotten.layer.drop()
	}
}

// PodStopped waits for the reads of network counters that are under way, which keep a pod's namespace alive.
// Between calls the collector holds no namespace open.
func (c *Collector) PodStopped(string) {
	c.namespaceReads.Lock()
	defer c.namespaceReads.Unlock()
}

func (c *Collector) lookup(id string) tracked {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return c.tracked[id]
}

func (c *Collector) all() []tracked {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return slices.AppendSeq(make([]tracked, 0, len(c.tracked)), maps.Values(c.tracked))
}

// LayerTotals sums the last counts of all writable layers.
func (c *Collector) LayerTotals() (bytes, inodes uint64) {
	for _, t := range c.all() {
		if t.layer != nil {
			usage, _ := t.layer.lastCount()
			bytes, inodes = bytes+usage.Bytes, inodes+usage.Inodes
		}
	}
	return bytes, inodes
}

// StalestAge is for how long a layer that may have changed has gone without a new count.
func (c *Collector) StalestAge() time.Duration {
	var stalest time.Duration
	for _, t := range c.all() {
		if t.layer != nil {
			stalest = max(stalest, t.layer.staleness())
		}
	}
	return stalest
}
