package network

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/types"
	types100 "github.com/containernetworking/cni/pkg/types/100"
	"github.com/sirupsen/logrus"
)

// Add attaches a pod and returns its addresses, in the plugins' order. After an error, call Del.
func (c *CNI) Add(ctx context.Context, attachment *Attachment) (ips []string, err error) {
	list, call, err := attachment.decode()
	if err != nil {
		return nil, err
	}
	defer c.gate.enter()()
	err = c.invoke(ctx, "add", c.options.Timeout, func(ctx context.Context) error {
		result, err := c.plugins.AddNetworkList(ctx, list, call)
		if err == nil {
			ips, err = podIPs(result, attachment.Interface)
		}
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("attach to CNI network %q: %w", list.Name, err)
	}
	return ips, nil
}

// Del undoes an Add, whole or partial, even if the namespace is gone. It can be repeated.
func (c *CNI) Del(ctx context.Context, attachment *Attachment) error {
	list, call, err := attachment.decode()
	if err != nil {
		return err
	}
	return c.del(ctx, list, call)
}

// DelCached detaches a pod whose Attachment was lost, by libcni's cache or else the present configuration.
func (c *CNI) DelCached(ctx context.Context, podID string) error {
	if podID == "" {
		// libcni would take this for every pod.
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
		if list, err := libcni.NetworkConfFromBytes(entry.Config); err == nil && len(list.Plugins) > 0 {
			found = true
			call := &libcni.RuntimeConf{ContainerID: podID, NetNS: entry.NetNS, IfName: entry.IfName, Args: entry.CniArgs, CapabilityArgs: entry.CapabilityArgs}
			if err := c.del(ctx, list, call); err != nil {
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

func (c *CNI) del(ctx context.Context, list *libcni.NetworkConfigList, call *libcni.RuntimeConf) error {
	// Plugins accept no namespace, but many fail on the plain file that a lost pin leaves.
	if !isNamespace(call.NetNS) {
		call.NetNS = ""
	}
	defer c.gate.enter()()
	err := c.invoke(ctx, "del", c.options.Timeout, func(ctx context.Context) error {
		return c.plugins.DelNetworkList(ctx, list, call)
	})
	if err != nil {
		return fmt.Errorf("detach from CNI network %q: %w", list.Name, err)
	}
	return nil
}

func (c *CNI) owns(cached *libcni.NetworkAttachment) bool {
	owner, marked := cached.CapabilityArgs[ownerCapability].(string)
	return marked && owner == c.options.Owner
}

func (a *Attachment) decode() (*libcni.NetworkConfigList, *libcni.RuntimeConf, error) {
	list, err := libcni.NetworkConfFromBytes(a.Config)
	if err != nil {
		return nil, nil, fmt.Errorf("the pod's saved CNI configuration is damaged: %w", err)
	}
	call := &libcni.RuntimeConf{ContainerID: a.PodID, NetNS: a.NetNS, IfName: a.Interface, Args: a.Args}
	if len(a.Capabilities) > 0 {
		if err := json.Unmarshal(a.Capabilities, &call.CapabilityArgs); err != nil {
			return nil, nil, fmt.Errorf("the pod's saved CNI capabilities are damaged: %w", err)
		}
	}
	return list, call, nil
}

// podIPs picks the addresses of the pod's own interface. Some plugins tie theirs to no interface.
func podIPs(result types.Result, name string) ([]string, error) {
	converted, err := types100.NewResultFromResult(result)
	if err != nil {
		return nil, fmt.Errorf("read the plugins' result: %w", err)
	}
	var ips []string
	for _, ip := range converted.IPs {
		if ip == nil || ip.Address.IP == nil {
			continue
		}
		if i := ip.Interface; i != nil && *i >= 0 && *i < len(converted.Interfaces) {
			if owner := converted.Interfaces[*i]; owner != nil && owner.Name != name {
				continue
			}
		}
		if address := ip.Address.IP.String(); !slices.Contains(ips, address) {
			ips = append(ips, address)
		}
	}
	if len(ips) == 0 {
		return nil, fmt.Errorf("the plugins gave %s no IP address", name)
	}
	return ips, nil
}
