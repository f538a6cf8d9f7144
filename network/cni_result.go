package network

import (
	"fmt"

	types100 "github.com/containernetworking/cni/pkg/types/100"
)

// Result returns what the plugins answered to a pod's ADD, from libcni's cache. After the DEL it is nil.
func (c *CNI) Result(attachment *Attachment) (*types100.Result, error) {
	list, call, err := attachment.decode()
	if err != nil {
		return nil, err
	}
	cached, err := c.plugins.GetNetworkListCachedResult(list, call)
	if err != nil {
		return nil, fmt.Errorf("read the cached CNI result: %w", err)
	}
	if cached == nil {
		return nil, nil
	}
	return types100.NewResultFromResult(cached)
}
