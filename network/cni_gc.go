package network

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/types"
)

const (
	// gcGrace is the longest that a GC holds up an ADD or DEL before it is killed.
	gcGrace = 500 * time.Millisecond
	gcRetry = 100 * time.Millisecond
)

var errPreempted = errors.New("pods are being attached or detached")

// GC frees what the network holds for pods that are gone. It sends DEL for our stale entries in
// libcni's cache, and then GC to plugins of CNI 1.1. livePodIDs is called while no Add runs, and
// must name every pod that may be attached. Another runtime's cached attachments count as live.
//
// GC waits for a moment with no ADD or DEL, and gives way to the next, until Options.Timeout.
func (c *CNI) GC(ctx context.Context, livePodIDs func() []string) error {
	current := c.reload()
	if current.err != nil {
		return fmt.Errorf("CNI GC did not run: %w", current.err)
	}
	if current.list.DisableGC {
		return nil
	}
	var stale []*libcni.NetworkAttachment
	err := c.whenIdle(ctx, func(context.Context) (err error) {
		stale, err = c.staleEntries(livePodIDs())
		return err
	})
	if err != nil {
		return err
	}
	// These are ordinary DELs: they run beside other pods' calls, and are not killed for them.
	var faults []error
	for _, entry := range stale {
		if list := cmp.Or(cachedList(entry), current.list); list.Name == entry.Network && !list.DisableGC {
			faults = append(faults, c.del(ctx, list, cachedCall(entry)))
		}
	}
	err = c.whenIdle(ctx, func(ctx context.Context) error { return c.collect(ctx, livePodIDs()) })
	return errors.Join(append(faults, err)...)
}

// whenIdle runs work while no ADD or DEL does, and starts it again if one cuts it short.
func (c *CNI) whenIdle(ctx context.Context, work func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, c.options.Timeout)
	defer cancel()
	for {
		err := c.gcLock.runExclusive(ctx, work)
		if !errors.Is(err, errPreempted) {
			return err
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("CNI GC did not run, because %w: %w", errPreempted, ctx.Err())
		case <-time.After(gcRetry):
		}
	}
}

func (c *CNI) staleEntries(live []string) ([]*libcni.NetworkAttachment, error) {
	cached, err := c.plugins.GetCachedAttachments("")
	if err != nil {
		return nil, fmt.Errorf("read the CNI cache: %w", err)
	}
	return slices.DeleteFunc(cached, func(entry *libcni.NetworkAttachment) bool {
		return !c.owns(entry) || slices.Contains(live, entry.ContainerID)
	}), nil
}

func (c *CNI) collect(ctx context.Context, live []string) error {
	current := c.reload()
	if current.err != nil {
		return fmt.Errorf("CNI GC did not run: %w", current.err)
	}
	cached, err := c.plugins.GetCachedAttachments("")
	if err != nil {
		return fmt.Errorf("read the CNI cache: %w", err)
	}
	// containerd's plugin and CRI-O keep their attachments in libcni's default cache.
	others, err := libcni.NewCNIConfig(nil, nil).GetCachedAttachments("")
	if err != nil {
		return fmt.Errorf("read other runtimes' CNI cache: %w", err)
	}
	valid := make([]types.GCAttachment, 0, len(live))
	for _, id := range live {
		valid = append(valid, types.GCAttachment{ContainerID: id, IfName: podInterface})
	}
	// That includes ours whose DEL has just failed. libcni would send it again with the present configuration
	// (GCNetworkList in libcni/api.go), and drop the entry although the address may still be leased.
	for _, entry := range slices.Concat(cached, others) {
		attachment := types.GCAttachment{ContainerID: entry.ContainerID, IfName: entry.IfName}
		if entry.Network == current.list.Name && !slices.Contains(valid, attachment) {
			valid = append(valid, attachment)
		}
	}
	err = c.invoke(ctx, "gc", func(ctx context.Context) error {
		return c.plugins.GCNetworkList(ctx, current.list, &libcni.GCArgs{ValidAttachments: valid})
	})
	if err != nil {
		return fmt.Errorf("GC of CNI network %q: %w", current.list.Name, err)
	}
	return nil
}
