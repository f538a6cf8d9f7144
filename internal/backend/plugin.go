package backend

// What the log and criserver check say while Facts.PluginOn is set.
const (
	pluginBlindsAgents = "containerd's own CRI plugin is on, and tells every agent that asks containerd's socket that this node has no containers"
	pluginHidesNetwork = "with containerd's own CRI plugin on, kubelet has no pod network figures in its summary or in /metrics/cadvisor"
	pluginTakesNRI     = "containerd's own CRI plugin is on, and so containerd replaces the NRI socket /var/run/nri/nri.sock each time it starts " +
		"(2.x by default, 1.7 if its NRI is enabled)"
	PluginFix = `For containerd 1.x and 2.x alike, put disabled_plugins = ["io.containerd.grpc.v1.cri"] at the top of /etc/containerd/config.toml, ` +
		`below version = 2 or a later version, and run systemctl restart containerd.`
)

// PluginHazards says what containerd's CRI plugin breaks, by whether containerd is the backend and whether NRI is on.
func PluginHazards(onContainerd, nri bool) []string {
	hazards := []string{pluginBlindsAgents}
	if onContainerd {
		hazards = append(hazards, pluginHidesNetwork)
	}
	if nri {
		hazards = append(hazards, pluginTakesNRI)
	}
	return hazards
}
