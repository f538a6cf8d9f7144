package convert

import (
	"fmt"
	"strings"
)

// A criDockerdFlag has an equivalent, or a reason why it has none.
type criDockerdFlag struct {
	name string
	// unset is the value that cri-dockerd uses without the flag.
	unset  string
	isBool bool
	// key is criserver's setting, which takes the same value.
	key    string
	isPath bool
	// reason says why the flag is dropped. With a key too, that is so only on containerd.
	reason string
}

// The flags that need more than their row.
const (
	networkPluginFlag  = "network-plugin"
	endpointFlag       = "container-runtime-endpoint"
	dockerEndpointFlag = "docker-endpoint"
	cniBinDirFlag      = "cni-bin-dir"
)

// criDockerdFlags are those of cri-dockerd 0.4. docs/migration-settings.md has the same list.
var criDockerdFlags = []criDockerdFlag{
	{name: networkPluginFlag, unset: "cni"},
	{name: cniBinDirFlag, unset: "/opt/cni/bin"},
	{name: "cni-conf-dir", unset: "/etc/cni/net.d", key: "cni-conf-dir", isPath: true},
	{name: "cni-cache-dir", unset: "/var/lib/cni/cache", key: "cni-cache-dir", isPath: true},
	{name: "pod-cidr", key: "pod-cidr"},
	{name: "pod-infra-container-image", unset: "registry.k8s.io/pause:3.10", key: "pod-infra-container-image"},
	{name: "image-pull-progress-deadline", unset: "1m", key: "image-pull-progress-deadline"},
	{name: "streaming-bind-addr", key: "streaming-bind-addr"},
	{name: "log-level", unset: "info", key: "log-level"},
	{name: dockerEndpointFlag, unset: "unix:///var/run/docker.sock", key: "docker-endpoint"},
	{name: "cri-dockerd-root-directory", unset: "/var/lib/cri-dockerd", key: "cri-dockerd-root-directory", isPath: true,
		reason: "it serves only to adopt pods, which the containerd backend cannot do"},
	{name: endpointFlag, unset: "unix:///var/run/cri-dockerd.sock", key: "cri-dockerd-endpoint",
		reason: "criserver serves its own socket, and kubelet is pointed at that"},
	{name: "hairpin-mode", unset: "none", reason: `set "hairpinMode" in the CNI configuration`},
	{name: "network-plugin-mtu", unset: "0", reason: `set "mtu" in the CNI configuration`},
	{name: "ipv6-dual-stack", unset: "false", isBool: true, reason: "it is not needed: every address of a pod is always reported"},
	{name: "runtime-cgroups", reason: "place the daemon with Slice= in its systemd unit"},
	{name: "runtime-request-timeout", unset: "0s", reason: "each call keeps the deadline that kubelet gives it"},
}

// parseArgs returns the last value of each flag, by name. pflag would refuse an unknown flag, or lose its value.
// cri-dockerd takes no other arguments, so a word after an unknown flag is that flag's value.
func parseArgs(args []string) (map[string]string, error) {
	given := map[string]string{}
	for ; len(args) > 0; args = args[1:] {
		arg := args[0]
		if arg == "" || arg == "--" {
			continue
		}
		if !strings.HasPrefix(arg, "-") {
			return nil, fmt.Errorf("cri-dockerd's argument %q is not a flag (write it as --name=value in its unit)", arg)
		}
		name, value, hasValue := strings.Cut(strings.TrimLeft(arg, "-"), "=")
		flag, known := findFlag(name)
		switch {
		case hasValue:
		case flag.isBool, !known && (len(args) == 1 || strings.HasPrefix(args[1], "-")):
			value = "true"
		case len(args) == 1:
			return nil, fmt.Errorf("cri-dockerd's flag %s has no value (write it as %[1]s=VALUE in its unit)", arg)
		default:
			args = args[1:]
			value = args[0]
		}
		given[name] = strings.TrimSpace(value)
	}
	return given, nil
}

func findFlag(name string) (criDockerdFlag, bool) {
	for _, flag := range criDockerdFlags {
		if flag.name == name {
			return flag, true
		}
	}
	return criDockerdFlag{}, false
}
