// Package network gives a pod its namespaces, its CNI attachment and its hosts and resolv.conf files.
//
// A namespace is pinned by a bind mount, which keeps it alive with no process in it. A pod is attached in
// steps: Plan freezes the CNI configuration into an Attachment, the caller saves that, and Add runs the
// plugins. Del then undoes the ADD from the saved copy, even if the node's configuration has changed.
package network

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/version"
	"github.com/sirupsen/logrus"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/cniconf"
)

const (
	// defaultTimeout is kubelet's own deadline for RunPodSandbox.
	defaultTimeout = 4 * time.Minute
	// Polling sees what a directory watch misses: link targets, plugin binaries and a directory not made yet.
	reloadInterval = time.Second
	// Each STATUS runs every plugin, so a healthy network is asked less often.
	statusInterval       = 10 * time.Second
	failedStatusInterval = time.Second
)

// Options configure CNI.
type Options struct {
	// BinDirs are searched for plugins, in order.
	BinDirs  []string
	ConfDir  string
	CacheDir string
	// ConfTemplate, if set, is the file from which the caller will fill an empty ConfDir.
	ConfTemplate string
	// Timeout bounds one ADD, STATUS or GC of the whole chain, and each plugin's DEL. Zero means four minutes.
	Timeout time.Duration
	// Observe may be nil.
	Observe backend.Observer
	// Owner tells this server's attachments from those of another criserver with the same CacheDir.
	Owner string
}

// CNI attaches pods to the node's network.
type CNI struct {
	options Options
	plugins *libcni.CNIConfig
	// uncached runs single plugins of a chain, where libcni would drop the whole chain's cache entry.
	uncached  *libcni.CNIConfig
	gcLock    gcLock
	histories histories

	reloading  sync.Mutex
	current    atomic.Pointer[loaded]
	lastStatus atomic.Pointer[statusResult]
	changed    chan struct{}
}

// loaded is one reading of the configuration. It has a list or an error.
type loaded struct {
	file string
	list *libcni.NetworkConfigList
	err  error
}

// statusResult is what the plugins of one configuration answered to STATUS.
type statusResult struct {
	of  *loaded
	err error
}

// NewCNI loads the configuration once. Ready reports any fault in it.
func NewCNI(options Options) *CNI {
	if options.Timeout <= 0 {
		options.Timeout = defaultTimeout
	}
	if options.Observe == nil {
		options.Observe = func(string, time.Duration, error) {}
	}
	c := &CNI{
		options:  options,
		plugins:  libcni.NewCNIConfigWithCacheDir(options.BinDirs, options.CacheDir, &pluginRunner{}),
		uncached: libcni.NewCNIConfigWithCacheDir(options.BinDirs, os.DevNull, &pluginRunner{}),
		changed:  make(chan struct{}, 1),
	}
	c.current.Store(c.load())
	return c
}

// Run follows the configuration and the plugins' STATUS until ctx ends.
func (c *CNI) Run(ctx context.Context) {
	var polling sync.WaitGroup
	defer polling.Wait()
	polling.Go(func() { c.pollStatus(ctx) })

	ticker := time.NewTicker(reloadInterval)
	defer ticker.Stop()
	var logged string
	for {
		current := c.reload()
		message, level := "the pod network is ready, from "+current.file, logrus.InfoLevel
		if err := c.Ready(); err != nil {
			message, level = "the pod network is not ready: "+err.Error(), logrus.WarnLevel
		}
		if message != logged {
			logrus.StandardLogger().Log(level, message)
			logged = message
		}
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		}
	}
}

// Ready says, from memory, why a pod could not be attached now.
func (c *CNI) Ready() error {
	current := c.current.Load()
	if current.err != nil || !hasStatusAndGC(current.list) {
		return current.err
	}
	if last := c.lastStatus.Load(); last != nil && last.of == current {
		return last.err
	}
	return fmt.Errorf("the CNI plugins of %s have not answered STATUS yet", current.file)
}

func (c *CNI) load() *loaded {
	file, list, err := cniconf.Read(c.options.ConfDir)
	if c.awaitsTemplate(err) {
		err = fmt.Errorf("%w in %s: it is written from %s when kubelet gives the node's pod CIDR", cniconf.ErrNone, c.options.ConfDir, c.options.ConfTemplate)
	}
	if err != nil {
		return &loaded{file: file, err: err}
	}
	for _, plugin := range list.Plugins {
		_, err := findPlugin(plugin.Network.Type, c.options.BinDirs)
		if ipam := plugin.Network.IPAM.Type; err == nil && needsIPAMBinary(plugin) {
			_, err = findPlugin(ipam, c.options.BinDirs)
		}
		if err != nil {
			return &loaded{file: file, err: fmt.Errorf("%s: %w", file, err)}
		}
	}
	return &loaded{file: file, list: list}
}

func (c *CNI) awaitsTemplate(readErr error) bool {
	return c.options.ConfTemplate != "" && errors.Is(readErr, cniconf.ErrNone)
}

// reload keeps the earlier reading, and so its STATUS result, while the configuration is the same.
func (c *CNI) reload() *loaded {
	c.reloading.Lock()
	defer c.reloading.Unlock()
	previous, next := c.current.Load(), c.load()
	if previous.err == nil && next.err == nil && previous.file == next.file && bytes.Equal(previous.list.Bytes, next.list.Bytes) {
		return previous
	}
	c.current.Store(next)
	select {
	case c.changed <- struct{}{}:
	default:
	}
	return next
}

// pollStatus asks the plugins of the current configuration for STATUS. While they are slow, the last result stands.
func (c *CNI) pollStatus(ctx context.Context) {
	for ctx.Err() == nil {
		current := c.current.Load()
		asking, cancel := context.WithCancel(ctx)
		var asker sync.WaitGroup
		if current.err == nil && hasStatusAndGC(current.list) {
			asker.Go(func() { c.pollStatusOf(asking, current) })
		}
		// A STATUS that hangs must not keep a corrected configuration waiting.
		for ctx.Err() == nil && c.current.Load() == current {
			select {
			case <-ctx.Done():
			case <-c.changed:
			}
		}
		cancel()
		asker.Wait()
	}
}

func (c *CNI) pollStatusOf(ctx context.Context, current *loaded) {
	for {
		err := c.status(ctx, current.file, current.list)
		if ctx.Err() != nil {
			return
		}
		c.lastStatus.Store(&statusResult{of: current, err: err})
		pause := statusInterval
		if err != nil {
			pause = failedStatusInterval
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(pause):
		}
	}
}

func (c *CNI) status(ctx context.Context, file string, list *libcni.NetworkConfigList) error {
	err := c.invoke(ctx, "status", func(ctx context.Context) error {
		return c.plugins.GetStatusNetworkList(ctx, list)
	})
	if err != nil {
		return fmt.Errorf("a CNI plugin of %s fails STATUS: %w", file, err)
	}
	return nil
}

// invoke runs one operation of a chain under its time limit, and reports it to the observer.
func (c *CNI) invoke(ctx context.Context, operation string, work func(context.Context) error) error {
	ctx, cancel := withLimit(ctx, c.options.Timeout)
	defer cancel()
	start := time.Now()
	err := work(ctx)
	if !errors.Is(err, errPreempted) {
		c.options.Observe(operation, time.Since(start), err)
	}
	return err
}

func withLimit(ctx context.Context, limit time.Duration) (context.Context, context.CancelFunc) {
	return context.WithTimeoutCause(ctx, limit, fmt.Errorf("no answer in %s: %w", limit, context.DeadlineExceeded))
}

func hasStatusAndGC(list *libcni.NetworkConfigList) bool {
	has, err := version.GreaterThanOrEqualTo(list.CNIVersion, "1.1.0")
	return has && err == nil
}

// needsIPAMBinary holds for the reference IPAM plugins. A vendor's IPAM type may be built into its main plugin.
func needsIPAMBinary(plugin *libcni.PluginConfig) bool {
	return slices.Contains([]string{"host-local", "dhcp", "static"}, plugin.Network.IPAM.Type)
}
