package network

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/types"
	types100 "github.com/containernetworking/cni/pkg/types/100"
)

// Add attaches a pod and returns its addresses, in the plugins' order. After an error, call Del.
func (c *CNI) Add(ctx context.Context, attachment *Attachment) (ips []string, err error) {
	list, call, err := attachment.decode()
	if err != nil {
		return nil, err
	}
	c.gcLock.lockShared()
	defer c.gcLock.unlockShared()
	c.histories.forget(attachment.PodID)
	runner := &countingRunner{}
	err = c.invoke(ctx, "add", func(ctx context.Context) error {
		result, err := libcni.NewCNIConfigWithCacheDir(c.options.BinDirs, c.options.CacheDir, runner).AddNetworkList(ctx, list, call)
		if err == nil {
			ips, err = podIPs(result, attachment.Interface)
		}
		return err
	})
	if err != nil {
		c.histories.set(attachment.PodID, history{failedAdd: &failedAdd{pluginsRun: runner.runs, err: err}})
		return nil, fmt.Errorf("attach to CNI network %q: %w", list.Name, err)
	}
	return ips, nil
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
