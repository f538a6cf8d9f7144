// Package cniresult reads what CNI plugins answer to an ADD.
package cniresult

import (
	"fmt"
	"slices"

	"github.com/containernetworking/cni/pkg/types"
	types100 "github.com/containernetworking/cni/pkg/types/100"
)

// PodIPs picks the addresses of the pod's own interface. Some plugins tie theirs to no interface.
func PodIPs(result types.Result, name string) ([]string, error) {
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
