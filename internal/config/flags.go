package config

import (
	"strconv"

	"github.com/spf13/pflag"
)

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
	boolVar(flags, &c.AdoptPods, "adopt-pods", "take over the pods of a cri-dockerd that has stopped, without restarting them")
	flags.Var(text(&c.CRIDockerdEndpoint, "socket", parseSocket), "cri-dockerd-endpoint", "cri-dockerd's socket; no pod is adopted while it answers")
	flags.Var(text(&c.CRIDockerdRoot, pathType, optional(parsePath)), "cri-dockerd-root-directory", "directory of cri-dockerd's checkpoints, from which an adopted pod's is removed with it")

	flags.Var(text(&c.ContainerdEndpoint, "socket", parseSocket), "containerd-endpoint", "containerd's socket")
	flags.Var(text(&c.ContainerdNamespace, "name", parseName), "containerd-namespace", "containerd namespace for images and containers")
	flags.Var(text(&c.ContainerdSnapshotter, "name", optional(parseName)), "containerd-snapshotter", "snapshotter for images and writable layers (default: overlayfs)")
	flags.Var(paths(&c.ContainerdHostsDirs), "containerd-hosts-dir", "directories of registry hosts.toml files")
	boolVar(flags, &c.VolatileLayers, "containerd-volatile-layers", "mount writable layers with overlayfs' volatile option, which skips their syncs")
	flags.Var(text(&c.NRISocket, pathType, optional(parsePath)), "nri-socket", "socket for NRI plugins (default: NRI is off)")

	flags.Var((*handlers)(&c.RuntimeHandlers), handlersKey, "handlers for RuntimeClass, as NAME=BINARY, NAME=TYPE or the file's map on one line")
	flags.Var(text(&c.DefaultRuntimeHandler, "name", optional(parseName)), "default-runtime-handler", "handler of pods that name none (default: runc, or Docker's default runtime)")

	flags.Var(paths(&c.CNIBinDirs), "cni-bin-dir", "directories searched, in order, for CNI plugins")
	flags.Var(text(&c.CNIConfDir, pathType, parsePath), "cni-conf-dir", "directory of CNI configuration files")
	flags.Var(text(&c.CNICacheDir, pathType, parsePath), "cni-cache-dir", "directory for cached CNI results")
	flags.Var(duration(&c.CNITimeout), "cni-timeout", "time allowed to set up or tear down a pod's network")
	flags.Var(&list{target: &c.PodCIDRs, kind: "cidrs", parse: parseCIDR}, "pod-cidr", "pod address ranges, for a kubelet with no API server to give it any")
	flags.Var(text(&c.CNIConfTemplate, pathType, optional(parseCNITemplate)), "cni-conf-template", "template from which a CNI configuration is written once the pod CIDR is known")
	boolVar(flags, &c.UnprivilegedPorts, "unprivileged-ports", "let any user in a pod bind ports below 1024")
	boolVar(flags, &c.UnprivilegedPing, "unprivileged-ping", "let any user in a pod send pings")

	flags.Var(text(&c.PauseImage, "image", parseImage), "pod-infra-container-image", "image of the pause container")
	flags.Var(choice(&c.Pause, PauseAuto, PauseAlways, PauseMinimal), "pause", "when a pod on containerd gets a pause container: auto (once it runs), always (first) or minimal (only if it needs one)")
	boolVar(flags, &c.PrimeCgroupLock, "prime-cgroup-lock", "take the kernel's cgroup lock ahead of the OCI runtime, which shortens each start")
	boolVar(flags, &c.CreateMissingHostPaths, "create-missing-host-paths", "create a mount's missing host path as a directory wherever it is, instead of refusing it")
	flags.Var(paths(&c.CreateHostPathsUnder), "create-host-paths-under", "trees in which a mount's missing host path is created as a directory; empty is none")
	boolVar(flags, &c.AllowOtherCRIPods, "allow-other-cri-pods", "be ready even while another CRI server has pods on this node")
	flags.Var(paths(&c.CDISpecDirs), "cdi-spec-dirs", "directories of CDI device specs")
	flags.Var(&list{target: &c.DefaultUlimits, kind: "limits", parse: parseUlimit, key: ulimitName}, "default-ulimits", "resource limits of every container, as NAME=SOFT:HARD (default: the daemon's own)")
	boolVar(flags, &c.DeviceOwnershipFromSecurityContext, "device-ownership-from-security-context", "give a container's devices to its runAsUser and runAsGroup")
	flags.Var(switchOrAuto(&c.SELinux), "selinux", "label containers for SELinux: on, off, or auto for where the node has it")
	boolVar(flags, &c.IgnoreImageVolumes, "ignore-image-volumes", "give an image's VOLUMEs no storage of their own")
	flags.Var(&scalar[int64]{&c.MaxLogLineSize, "size", parseLogLineSize, formatSize}, "max-log-line-size", "a longer line of a container's output is split in its log; 0 splits only at 16Mi")

	flags.Var(duration(&c.PullProgressDeadline), "image-pull-progress-deadline", "a pull fails after this long with no progress")
	flags.Var(text(&c.CredentialsFile, pathType, optional(parsePath)), "image-credentials-file", "Docker-style config.json with the login for the pause image")
	flags.Var(text(&c.GlobalCredentialsFile, pathType, optional(parsePath)), "global-credentials-file", "Docker-style config.json with logins for any image")
	flags.Var(&list{target: &c.PinnedImages, kind: "images", parse: parseImagePattern}, "pinned-images", "images that kubelet never collects; a trailing * matches a prefix")
	boolVar(flags, &c.DiscardUnpackedLayers, "discard-unpacked-layers", "drop an image's compressed layers once they are unpacked")
	flags.Var(&scalar[int]{&c.Pulls.Connections, "number", parseCount(1), strconv.Itoa}, "max-concurrent-downloads", "requests for layers that all pulls together make at once")
	flags.Var(&scalar[int64]{&c.Pulls.RangeSize, "size", parseRangeSize, formatSize}, "download-range-size", "a larger layer is downloaded as several ranges of this size at once")
	flags.Var(&scalar[int]{&c.Pulls.Unpacks, "number", parseCount(0), strconv.Itoa}, "max-concurrent-unpacks", "layers that all pulls together unpack at once; 0 leaves unpacking to containerd")

	flags.Var(text(&c.StreamingAddress, "address", parseStreamingAddress), "streaming-bind-addr", "address for exec, attach and port-forward; port 0 is any free port")
	flags.Var(text(&c.MetricsAddress, "address", optional(parseHostPort)), "metrics-bind-addr", "address for /metrics, /healthz, /readyz and /configz (default: off)")
	boolVar(flags, &c.Pprof, "pprof", "serve Go's profiles under /debug/pprof/ on the metrics address")
	flags.Var(text(&c.TracingEndpoint, "address", optional(parseHostPort)), "tracing-endpoint", "OTLP gRPC collector for the spans that continue kubelet's traces (default: off)")
	flags.Var(&scalar[float64]{&c.DiskUsageBudget, "percent", parseShare, formatShare}, "disk-usage-budget", "share of one core that measuring writable layers may use")
	flags.Var(choice(&c.LogLevel, "trace", "debug", "info", "warn", "warning", "error", "fatal", "panic"), "log-level", "trace, debug, info, warn or error")
	flags.Var(choice(&c.LogFormat, Text, JSON), "log-format", "text or json")
	return flags
}

// usedOnlyBy lists, for each backend, the settings that the other one ignores. Both use both daemons' sockets,
// to look for another CRI server's pods.
var usedOnlyBy = map[string][]string{
	Docker: {"docker-log-spool-size", "cri-dockerd-endpoint", "cri-dockerd-root-directory"},
	Containerd: {
		"containerd-namespace", "containerd-snapshotter", "containerd-hosts-dir", "containerd-volatile-layers",
		"nri-socket", "discard-unpacked-layers", "max-concurrent-downloads", "download-range-size", "max-concurrent-unpacks",
	},
}

// onDocker says what does the job of a setting that Docker ignores.
var onDocker = map[string]string{
	"containerd-snapshotter":     `set "storage-driver" in daemon.json`,
	"containerd-hosts-dir":       `set "registry-mirrors" and "insecure-registries" in daemon.json, and put certificates in /etc/docker/certs.d`,
	"containerd-volatile-layers": "Docker mounts the layers itself, and never as volatile",
	"max-concurrent-downloads":   `set "max-concurrent-downloads" in daemon.json`,
	"discard-unpacked-layers":    `Docker's classic image store always drops them: set "features": {"containerd-snapshotter": false} in daemon.json`,
}
