package config

import (
	"fmt"

	"github.com/spf13/pflag"
)

const networkPluginFlag = "network-plugin"

// idleFlags are cri-dockerd's flags that have nothing to do here, each with the reason.
var idleFlags = []struct {
	name   string
	isBool bool
	reason string
}{
	{"cri-dockerd-root-directory", false, "criserver keeps its own state, in --root-directory"},
	{"hairpin-mode", false, `set "hairpinMode" in the CNI configuration`},
	{"ipv6-dual-stack", true, "every address of a pod is always reported"},
	{"network-plugin-mtu", false, `set "mtu" in the CNI configuration`},
	{"runtime-cgroups", false, "place the daemon with Slice= in its systemd unit"},
	{"runtime-request-timeout", false, "each call keeps the deadline that kubelet gives it"},
}

// bindCRIDockerd accepts the rest of cri-dockerd's command line, so that its unit files keep working.
func bindCRIDockerd(flags *pflag.FlagSet) {
	for _, idle := range idleFlags {
		if idle.isBool {
			flags.Bool(idle.name, false, idle.reason)
		} else {
			flags.String(idle.name, "", idle.reason)
		}
		flags.Lookup(idle.name).Hidden = true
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
	for _, idle := range idleFlags {
		if flags.Changed(idle.name) {
			warnings = append(warnings, fmt.Sprintf("--%s has no effect: %s", idle.name, idle.reason))
		}
	}
	return warnings, nil
}
