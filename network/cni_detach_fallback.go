package network

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/types"
	"github.com/sirupsen/logrus"

	"github.com/criserver/criserver/internal/cniconf"
	"github.com/criserver/criserver/internal/cniresult"
)

// fallBack decides what follows when the saved chain's plugin at index fails DEL. It returns nil if
// the walk may go on. Few plugins say whether a failure will last, so the evidence is what the
// operator has done since the ADD: a plugin that is still configured as it was may yet work.
func (d *detachment) fallBack(ctx context.Context, index int, failure error) error {
	plugin := d.saved.Plugins[index]
	if d.createdNothing(ctx, index, failure) {
		d.log(failure).Info("Passing over a CNI plugin that made nothing for the pod")
		return nil
	}
	// Use cniconf.Read, because reload also fails on a missing binary, and that is one of the cases handled below.
	_, present, err := cniconf.Read(d.cni.options.ConfDir)
	if err != nil {
		// Some networks take their file away while their agent restarts, so that alone proves nothing.
		if !d.uninstalled(plugin, failure) {
			return failure
		}
		return d.skipPlugin(ctx, index, nil, failure)
	}
	successor := successorOf(plugin, present)
	switch {
	case successor != nil && !d.changeMayFix(plugin, successor, present.Name):
		switch {
		case d.uninstalled(plugin, failure):
			return fmt.Errorf("%w; if it is gone for good, take it out of the CNI configuration", failure)
		case d.result != nil || d.withinGrace():
			return failure
		}
		// The ADD failed too. The plugin may object to the pod itself, which no change to the node will cure.
		return d.skipPlugin(ctx, index, present, failure)
	case d.asksToWait(failure):
		return failure
	case successor == nil:
		return d.skipPlugin(ctx, index, present, failure)
	}
	// Leases and firewall rules are filed under the network's name, so that stays the saved one.
	if err := d.send(ctx, d.saved.Name, present.CNIVersion, successor); err != nil {
		return fmt.Errorf("%w; with the present configuration: %w", failure, err)
	}
	// The present entry may keep its leases elsewhere.
	if _, err := d.releaseAddress(ctx, plugin); err != nil {
		return err
	}
	d.log(failure).Warn("CNI DEL failed with the pod's saved configuration, and worked with the present one")
	return nil
}

// createdNothing reports whether the pod's failed ADD never reached this plugin, or was turned down by it
// outright. A first plugin that answers ADD and DEL with the same error cannot read its configuration.
func (d *detachment) createdNothing(ctx context.Context, index int, failure error) bool {
	add := d.history.failedAdd
	switch {
	case add == nil:
		return false
	case index >= add.pluginsRun:
		return true
	case add.pluginsRun > 1 || !add.endedWith(failure):
		return false
	}
	ipam := d.ipamOf(d.saved.Plugins[0])
	if ipam == nil {
		return true
	}
	err := d.send(ctx, d.saved.Name, d.saved.CNIVersion, ipam)
	return err == nil || add.endedWith(err)
}

// skipPlugin gives up on a plugin, and frees its address by other means.
// present is nil if the node has no readable configuration.
func (d *detachment) skipPlugin(ctx context.Context, index int, present *libcni.NetworkConfigList, failure error) error {
	plugin := d.saved.Plugins[index]
	released, err := d.releaseAddress(ctx, plugin)
	switch {
	case err != nil:
		return err
	case released, index > 0 && plugin.Network.IPAM.Type == "":
		d.log(failure).Warn("Passing over a CNI plugin whose DEL cannot work; its own rules for the pod may remain")
		return nil
	case present == nil:
		d.leftForGC = true
		d.log(failure).Warn("The pod's address stays leased until the node has a CNI network again")
		return nil
	}
	// The plugin may have delegated to what is now the network, as Multus does.
	for _, network := range slices.Compact([]string{present.Name, d.saved.Name}) {
		for _, other := range slices.Backward(present.Plugins) {
			if err := d.send(ctx, network, present.CNIVersion, other); err != nil && network == present.Name {
				return fmt.Errorf("%w; with the present configuration: %w", failure, err)
			}
		}
	}
	d.log(failure).Warn("Sent CNI DEL to the present network in place of a plugin whose DEL cannot work; an address that only it knew stays leased")
	return ctx.Err()
}

// releaseAddress sends DEL to a plugin's IPAM plugin, as the plugin would have. It fails only if a retry may do better.
func (d *detachment) releaseAddress(ctx context.Context, plugin *libcni.PluginConfig) (released bool, err error) {
	ipam := d.ipamOf(plugin)
	if ipam == nil {
		return false, nil
	}
	err = d.send(ctx, d.saved.Name, d.saved.CNIVersion, ipam)
	// host-local needs only the disk, so it should be able to undo what it has done. Others may need a daemon that is gone.
	mayRecover := hasCode(err, types.ErrTryAgainLater) || (ipam.Network.Type == "host-local" && d.result != nil)
	if err == nil || ctx.Err() != nil || (mayRecover && d.withinGrace()) {
		return err == nil, err
	}
	d.log(err).Warn("The IPAM plugin fails DEL with the pod's saved configuration")
	return false, nil
}

// ipamOf returns the call that a plugin delegates to its IPAM plugin, or nil if no such binary is installed.
func (d *detachment) ipamOf(plugin *libcni.PluginConfig) *libcni.PluginConfig {
	delegated := *plugin.Network
	delegated.Type = delegated.IPAM.Type
	if !d.installed(delegated.Type) {
		return nil
	}
	return &libcni.PluginConfig{Network: &delegated, Bytes: plugin.Bytes}
}

func (d *detachment) installed(binary string) bool {
	_, err := findPlugin(binary, d.cni.options.BinDirs)
	return err == nil
}

// uninstalled reports whether a plugin failed for want of its own binary or its IPAM plugin's.
func (d *detachment) uninstalled(plugin *libcni.PluginConfig, failure error) bool {
	ipam := plugin.Network.IPAM.Type
	execsIPAM := needsIPAMBinary(plugin) || (ipam != "" && strings.Contains(failure.Error(), strconv.Quote(ipam)))
	return !d.installed(plugin.Network.Type) || (execsIPAM && !d.installed(ipam))
}

// asksToWait honours CNI's "try again later", but not for ever: a plugin whose daemon is gone says it too.
func (d *detachment) asksToWait(failure error) bool {
	return hasCode(failure, types.ErrTryAgainLater) && d.withinGrace()
}

// withinGrace reports whether to keep retrying a plugin that could be skipped. The grace period starts
// at the first such failure, and lasts for Options.Timeout, the time that a hung plugin would be given.
func (d *detachment) withinGrace() bool {
	if d.history.waitingSince.IsZero() {
		d.history.waitingSince = time.Now()
	}
	return time.Since(d.history.waitingSince) < d.cni.options.Timeout
}

// changeMayFix reports whether a plugin's entry has changed in a way that could explain a failure with the saved one.
func (d *detachment) changeMayFix(saved, present *libcni.PluginConfig, presentNetwork string) bool {
	if d.result != nil && presentNetwork != d.saved.Name && saved.Network.IPAM.Type == present.Network.IPAM.Type {
		// The saved ranges worked for the ADD, and those of another network do not hold the address.
		return !sameSettings(saved, present, "ipam")
	}
	return !sameSettings(saved, present)
}

// successorOf finds the entry that stands for a saved one in the present list, or nil.
func successorOf(saved *libcni.PluginConfig, present *libcni.NetworkConfigList) (successor *libcni.PluginConfig) {
	for _, plugin := range present.Plugins {
		if plugin.Network.Type == saved.Network.Type && (successor == nil || sameSettings(saved, plugin)) {
			successor = plugin
		}
	}
	return successor
}

// sameSettings can compare bytes, because libcni has encoded each entry afresh, with sorted keys.
func sameSettings(a, b *libcni.PluginConfig, ignored ...string) bool {
	settings := func(plugin *libcni.PluginConfig) (fields map[string]json.RawMessage) {
		_ = json.Unmarshal(plugin.Bytes, &fields)
		// The list overrides these two.
		for _, key := range append([]string{"name", "cniVersion"}, ignored...) {
			delete(fields, key)
		}
		return fields
	}
	return maps.EqualFunc(settings(a), settings(b), func(a, b json.RawMessage) bool { return bytes.Equal(a, b) })
}

func (d *detachment) log(failure error) *logrus.Entry {
	entry := logrus.WithField("pod", d.call.ContainerID).WithError(failure)
	if d.result != nil {
		ips, _ := cniresult.PodIPs(d.result, d.call.IfName)
		entry = entry.WithField("ips", ips)
	}
	return entry
}
