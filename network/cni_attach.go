package network

import (
	"context"
	"encoding/json"
	"fmt"

	"github.com/containernetworking/cni/libcni"

	"github.com/criserver/criserver/internal/cniresult"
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
			ips, err = cniresult.PodIPs(result, attachment.Interface)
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
