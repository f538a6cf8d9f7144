package network

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/types"
	"github.com/containernetworking/cni/pkg/version"
	"github.com/sirupsen/logrus"
)

// Del undoes an Add, whole or partial, even if the namespace is gone. It can be repeated.
//
// Each plugin gets the configuration of its ADD first. Where that can never work, Del turns to the
// present configuration, or skips a plugin that was uninstalled. An error means: try again.
func (c *CNI) Del(ctx context.Context, attachment *Attachment) error {
	list, call, err := attachment.decode()
	if err != nil {
		logrus.WithField("pod", attachment.PodID).WithError(err).Warn("Detaching the pod by the CNI cache")
		return c.DelCached(ctx, attachment.PodID)
	}
	return c.del(ctx, list, call)
}

// DelCached detaches a pod whose Attachment was lost, by libcni's cache or else the present configuration.
func (c *CNI) DelCached(ctx context.Context, podID string) error {
	if podID == "" {
		// For an empty ID, GetCachedAttachments returns the attachments of every pod.
		return errors.New("detach from CNI: the pod has no ID")
	}
	cached, err := c.plugins.GetCachedAttachments(podID)
	if err != nil {
		return fmt.Errorf("read the CNI cache: %w", err)
	}
	found := false
	for _, entry := range cached {
		// A delegating plugin, such as Multus, caches its own calls here, and undoes them itself.
		if entry.IfName != podInterface || (!c.owns(entry) && slices.ContainsFunc(cached, c.owns)) {
			continue
		}
		if list := cachedList(entry); list != nil {
			found = true
			if err := c.del(ctx, list, cachedCall(entry)); err != nil {
				return err
			}
		}
	}
	if found {
		return nil
	}
	current := c.reload()
	if current.err != nil {
		// With no trace of an ADD and no network, an error would only keep the pod for ever.
		logrus.WithField("pod", podID).Warnf("no CNI DEL was sent for a pod with a lost record: %v", current.err)
		return nil
	}
	return c.del(ctx, current.list, &libcni.RuntimeConf{ContainerID: podID, IfName: podInterface, Args: podArgs(podID, nil)})
}

// cachedList returns nil if the entry's configuration is damaged.
func cachedList(entry *libcni.NetworkAttachment) *libcni.NetworkConfigList {
	list, err := libcni.NetworkConfFromBytes(entry.Config)
	if err != nil || len(list.Plugins) == 0 {
		return nil
	}
	return list
}

func cachedCall(entry *libcni.NetworkAttachment) *libcni.RuntimeConf {
	return &libcni.RuntimeConf{ContainerID: entry.ContainerID, NetNS: entry.NetNS, IfName: entry.IfName, Args: entry.CniArgs, CapabilityArgs: entry.CapabilityArgs}
}

func (c *CNI) del(ctx context.Context, list *libcni.NetworkConfigList, call *libcni.RuntimeConf) error {
	// Plugins accept an empty CNI_NETNS, but many fail on the plain file that stays when a pin's mount is gone.
	if !isNamespace(call.NetNS) {
		call.NetNS = ""
	}
	c.gcLock.lockShared()
	defer c.gcLock.unlockShared()
	start := time.Now()
	d := &detachment{cni: c, saved: list, call: call, history: c.histories.get(call.ContainerID)}
	err := d.run(ctx)
	c.options.Observe("del", time.Since(start), err)
	if err != nil {
		c.histories.set(call.ContainerID, d.history)
		return fmt.Errorf("detach from CNI network %q: %w", list.Name, err)
	}
	c.histories.forget(call.ContainerID)
	return nil
}

// detachment is one attempt at a pod's DEL. It walks the chain itself, because libcni stops at the
// first plugin that fails (DelNetworkList in libcni/api.go), and the address is usually held by the last one that it would ask.
type detachment struct {
	cni     *CNI
	saved   *libcni.NetworkConfigList
	call    *libcni.RuntimeConf
	history history
	// result is what the ADD returned. It is nil if the ADD never finished.
	result types.Result
	// leftForGC keeps the cache entry, so that GC repeats the DEL once the node has a network again.
	leftForGC bool
}

func (d *detachment) run(ctx context.Context) error {
	if result, err := d.cni.plugins.GetNetworkListCachedResult(d.saved, d.call); err == nil {
		d.result = result
	}
	for i, plugin := range slices.Backward(d.saved.Plugins) {
		err := d.send(ctx, d.saved.Name, d.saved.CNIVersion, plugin)
		if err != nil && ctx.Err() == nil {
			err = d.fallBack(ctx, i, err)
		}
		if err != nil {
			return err
		}
	}
	if d.leftForGC {
		return nil
	}
	// With no plugins, this only removes the cache entry.
	return d.cni.plugins.DelNetworkList(ctx, &libcni.NetworkConfigList{Name: d.saved.Name}, d.call)
}

// send gives one plugin its DEL. A plugin that does not speak cniVersion is offered the others, newest first.
func (d *detachment) send(ctx context.Context, network, cniVersion string, plugin *libcni.PluginConfig) error {
	// Each plugin has its own limit, so that a hung one that is skipped leaves time for the rest.
	ctx, cancel := withLimit(ctx, d.cni.options.Timeout)
	defer cancel()
	err := d.sendAs(ctx, network, cniVersion, plugin)
	for _, other := range slices.Backward(version.All.SupportedVersions()) {
		if hasCode(err, types.ErrIncompatibleCNIVersion) && other != cniVersion {
			err = d.sendAs(ctx, network, other, plugin)
		}
	}
	return err
}

func (d *detachment) sendAs(ctx context.Context, network, cniVersion string, plugin *libcni.PluginConfig) error {
	// DEL has carried the ADD's result since CNI 0.4.0.
	if carries, _ := version.GreaterThanOrEqualTo(cniVersion, "0.4.0"); carries && d.result != nil {
		if result, err := d.result.GetAsVersion(cniVersion); err == nil {
			injected, err := libcni.InjectConf(plugin, map[string]any{"prevResult": result})
			if err != nil {
				return err
			}
			plugin = &libcni.PluginConfig{Network: plugin.Network, Bytes: injected.Bytes}
		}
	}
	return d.cni.uncached.DelNetworkList(ctx, &libcni.NetworkConfigList{Name: network, CNIVersion: cniVersion, Plugins: []*libcni.PluginConfig{plugin}}, d.call)
}

func hasCode(err error, code uint) bool {
	reported, ok := errors.AsType[*types.Error](err)
	return ok && reported.Code == code
}
