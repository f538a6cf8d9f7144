package config

import "github.com/spf13/pflag"

// flags returns a flag for every setting, bound to c, in the order that `criserver config` prints them.
func (c *Config) flags() *pflag.FlagSet {
	flags := pflag.NewFlagSet("settings", pflag.ContinueOnError)
	flags.SortFlags = false
	flags.Var(choice(&c.Backend, Docker, Containerd), "backend", "daemon that runs the containers: docker or containerd")
	flags.Var(text(&c.Endpoint, "socket", parseListenEndpoint), "container-runtime-endpoint", "socket to serve CRI on, or fd:// for only the sockets that systemd passes")
	flags.Var(text(&c.RootDirectory, pathType, parsePath), "root-directory", "directory for state that outlives a reboot")
	flags.Var(text(&c.RunDirectory, pathType, parsePath), "run-directory", "directory for pinned namespaces and other state that a reboot clears")
	flags.Var(choice(&c.CgroupDriver, "", "systemd", "cgroupfs"), "cgroup-driver", "systemd or cgroupfs (default: Docker's own; on containerd, systemd where systemd runs)")

	flags.Var(text(&c.DockerEndpoint, "socket", parseSocket), "docker-endpoint", "Docker's local socket; DOCKER_HOST replaces the default")
	flags.Var(&scalar[int64]{&c.DockerSpoolSize, "size", parseSpoolSize, formatSize}, "docker-log-spool-size", "output that Docker keeps for each container while criserver is down")

	flags.Var(text(&c.ContainerdEndpoint, "socket", parseSocket), "containerd-endpoint", "containerd's socket")
	flags.Var(text(&c.ContainerdNamespace, "name", parseName), "containerd-namespace", "containerd namespace for images and containers")
	flags.Var(text(&c.ContainerdSnapshotter, "name", optional(parseName)), "containerd-snapshotter", "snapshotter for images and writable layers (default: overlayfs)")
	flags.Var(paths(&c.ContainerdHostsDirs), "containerd-hosts-dir", "directories of registry hosts.toml files")
	flags.Var((*handlers)(&c.RuntimeHandlers), "runtime-handlers", "handlers for RuntimeClass, as NAME=BINARY or NAME=TYPE")
	flags.Var(text(&c.NRISocket, pathType, optional(parsePath)), "nri-socket", "socket for NRI plugins (default: NRI is off)")

	flags.Var(paths(&c.CNIBinDirs), "cni-bin-dir", "directories searched, in order, for CNI plugins")
	flags.Var(text(&c.CNIConfDir, pathType, parsePath), "cni-conf-dir", "directory of CNI configuration files")
	flags.Var(text(&c.CNICacheDir, pathType, parsePath), "cni-cache-dir", "directory for cached CNI results")
	flags.Var(duration(&c.CNITimeout), "cni-timeout", "time allowed to set up or tear down a pod's network")
	flags.Var(&list{target: &c.PodCIDRs, kind: "cidrs", parse: parseCIDR}, "pod-cidr", "pod address ranges, for a kubelet with no API server to give it any")

	flags.Var(text(&c.PauseImage, "image", parseImage), "pod-infra-container-image", "image of the pause container")
	flags.Var(choice(&c.Pause, PauseAuto, PauseAlways), "pause", "auto gives a pod a pause container only where it needs one; always gives every pod one")
	boolVar(flags, &c.CreateMissingHostPaths, "create-missing-host-paths", "create a mount's missing host path as a directory wherever it is, instead of refusing it")
	flags.Var(paths(&c.CreateHostPathsUnder), "create-host-paths-under", "trees in which a mount's missing host path is created as a directory; empty is none")
	boolVar(flags, &c.AllowOtherCRIPods, "allow-other-cri-pods", "be ready even while another CRI server has pods on the daemon")
	flags.Var(paths(&c.CDISpecDirs), "cdi-spec-dirs", "directories of CDI device specs")

	flags.Var(duration(&c.PullProgressDeadline), "image-pull-progress-deadline", "a pull fails after this long with no progress")
	flags.Var(text(&c.CredentialsFile, pathType, optional(parsePath)), "image-credentials-file", "Docker-style config.json with the login for the pause image")

	flags.Var(text(&c.StreamingAddress, "address", parseStreamingAddress), "streaming-bind-addr", "address for exec, attach and port-forward; port 0 is any free port")
	flags.Var(text(&c.MetricsAddress, "address", optional(parseHostPort)), "metrics-bind-addr", "address for /metrics, /healthz, /readyz and /configz (default: off)")
	flags.Var(&scalar[float64]{&c.DiskUsageBudget, "percent", parseShare, formatShare}, "disk-usage-budget", "share of one core that measuring writable layers may use")
	flags.Var(choice(&c.LogLevel, "trace", "debug", "info", "warn", "warning", "error", "fatal", "panic"), "log-level", "trace, debug, info, warn or error")
	flags.Var(choice(&c.LogFormat, Text, JSON), "log-format", "text or json")
	return flags
}

// usedOnlyBy lists, for each backend, the settings that the other one ignores.
var usedOnlyBy = map[string][]string{
	Docker:     {"docker-endpoint", "docker-log-spool-size"},
	Containerd: {"containerd-endpoint", "containerd-namespace", "containerd-snapshotter", "containerd-hosts-dir", "runtime-handlers", "nri-socket"},
}
