package config

import (
	"fmt"

	"github.com/spf13/pflag"
)

const networkPluginFlag = "network-plugin"

// ignoredFlags are cri-dockerd's flags that have no effect here, each with the reason.
var ignoredFlags = []struct {
	name   string
	isBool bool
	reason string
}{
	{"hairpin-mode", false, `set "hairpinMode" in the CNI configuration`},
	{"ipv6-dual-stack", true, "every address of a pod is always reported"},
	{"network-plugin-mtu", false, `set "mtu" in the CNI configuration`},
	{"runtime-cgroups", false, "place the daemon with Slice= in its systemd unit"},
	{"runtime-request-timeout", false, "each call keeps the deadline that kubelet gives it"},
}

// bindCRIDockerd accepts the rest of cri-dockerd's command line, so that its unit files keep working.
func bindCRIDockerd(flags *pflag.FlagSet) {
	for _, ignored := range ignoredFlags {
		if ignored.isBool {
			flags.Bool(ignored.name, false, ignored.reason)
		} else {
			flags.String(ignored.name, "", ignored.reason)
		}
		flags.Lookup(ignored.name).Hidden = true
	}
	flags.String(networkPluginFlag, "cni", "only cni is supported")
	flags.Lookup(networkPluginFlag).Hidden = true
}

// reviewCRIDockerd warns of each such flag that was given, and refuses what cannot be honoured.
func reviewCRIDockerd(flags *pflag.FlagSet) (warnings []string, err error) {
	if plugin := flags.Lookup(networkPluginFlag).Value.String(); plugin != "cni" {
		return nil, fmt.Errorf("--%s=%s is not supported: pods are networked only by CNI. For a bridge such as kubenet's or "+
			"Docker's, drop the flag and put a configuration for the bridge, host-local and portmap plugins in --cni-conf-dir",
			networkPluginFlag, plugin)
	}
	for _, ignored := range ignoredFlags {
		if flags.Changed(ignored.name) {
			warnings = append(warnings, fmt.Sprintf("--%s has no effect: %s", ignored.name, ignored.reason))
		}
	}
	return warnings, nil
}
