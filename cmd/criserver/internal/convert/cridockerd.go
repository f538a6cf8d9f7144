package convert

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/criserver/criserver/internal/config"
)

// FromCRIDockerd converts cri-dockerd's command line, which args has without the program.
func FromCRIDockerd(args []string, target Target) (*Result, error) {
	d, err := newDraft(target)
	if err != nil {
		return nil, err
	}
	given, err := parseArgs(args)
	if err != nil {
		return nil, err
	}
	for _, flag := range criDockerdFlags {
		value, isSet := given[flag.name]
		if !isSet {
			value = flag.unset
		}
		if err := d.convertFlag(flag, value); err != nil {
			return nil, err
		}
	}
	for _, name := range slices.Sorted(maps.Keys(given)) {
		if _, known := findFlag(name); !known {
			d.drop("--"+name, unlessSecret(name, given[name]), "criserver does not know this flag")
		}
	}
	if d.onDocker() {
		d.settings["adopt-pods"] = "true"
	} else if err := d.set("cgroup-driver", target.CgroupDriver); err != nil {
		return nil, fmt.Errorf("the cgroup driver of Docker: %w", err)
	}
	d.differsFromCRIDockerd(given)
	d.convertDockersSELinux()
	return d.finish("cri-dockerd")
}

// convertDockersSELinux keeps pods unconfined if they were. Docker labels them only with selinux-enabled, and the
// containerd backend wherever the kernel can.
func (d *draft) convertDockersSELinux() {
	switch {
	case d.onDocker():
	case d.target.Docker == nil:
		d.differs("Pods are confined wherever the kernel enforces SELinux: Docker could not be asked whether it has selinux-enabled, " +
			"so if it has not, put selinux: off in config.d.")
	case !d.target.Docker.SELinux:
		d.settings["selinux"] = config.SELinuxOff
	}
}

func (d *draft) convertFlag(flag criDockerdFlag, value string) error {
	switch old := "--" + flag.name; {
	case flag.name == networkPluginFlag:
		return checkNetworkPlugin(value)
	case value == "", flag.name == endpointFlag && strings.HasPrefix(value, config.Inherited):
	case flag.name == cniBinDirFlag:
		d.carryCNIBinDirs(old, strings.Split(value, ","))
	case flag.name == dockerEndpointFlag && d.onDocker():
		// The default in its place might be another Docker.
		if err := d.set(flag.key, value); err != nil {
			return fmt.Errorf("cri-dockerd's %s: %w. Have dockerd listen on a socket too, and give cri-dockerd that one first", old, err)
		}
	case flag.key == "", flag.reason != "" && !d.onDocker():
		if !sameValue(value, flag.unset) {
			d.drop(old, value, flag.reason)
		}
	case flag.isPath:
		d.carry(old, flag.key, fromRoot(value))
	default:
		d.carry(old, flag.key, value)
	}
	return nil
}

func checkNetworkPlugin(name string) error {
	if name == "cni" {
		return nil
	}
	return fmt.Errorf("cri-dockerd has --%s=%q, and criserver networks pods only by CNI. Drain the node, put a configuration for the "+
		"bridge, host-local and portmap plugins in --cni-conf-dir, restart cri-dockerd with --%[1]s=cni, and try again", networkPluginFlag, name)
}

func (d *draft) differsFromCRIDockerd(given map[string]string) {
	d.differs("Agents that connect to cri-dockerd's socket must be given criserver's, %s.", config.SocketPath(config.Default().Endpoint))
	d.differs("A container's imageID loses its docker-pullable:// or docker:// prefix, and reads REPOSITORY@sha256:... or sha256:... instead.")
	const logs = "The logs of new containers in /var/log/pods are real files in CRI format, and not links to Docker's JSON logs, so a log " +
		"collector needs its CRI parser"
	if d.onDocker() {
		d.differs(logs + "; an adopted container keeps its link until it is replaced.")
		d.differs("kubelet's containerLogMaxSize and containerLogMaxFiles rotate the logs of new containers, and the log-driver and log-opts " +
			"of Docker's daemon.json no longer apply to them.")
		d.differs("If Docker's daemon.json sets init, no-new-privileges or userns-remap, those do not apply to new containers.")
	} else {
		d.differs(logs + ".")
		d.differs("Images are pulled again, since criserver does not see Docker's: one that no registry has, such as the pause image on an "+
			"offline node, needs `docker save IMAGE | ctr --namespace %s images import -` first.", config.Default().ContainerdNamespace)
		d.differs("Container IDs in a pod's status begin with containerd://, and no longer with docker://.")
		d.differs("Docker's daemon.json no longer applies to pods: its mirrors and insecure registries belong in hosts.toml files, its " +
			"runtimes in runtime-handlers, its default-runtime in default-runtime-handler, and its ulimits in default-ulimits.")
		d.differs("`docker ps` no longer shows pods, and they cannot use an image that `docker build` has made on the node.")
		if d.target.CgroupDriver == "" {
			d.differs("The cgroup driver is systemd where systemd runs, whatever Docker's was, so a kubelet older than 1.31 needs the same cgroupDriver.")
		}
		d.differsOnContainerd()
	}
	if given["streaming-bind-addr"] == "" {
		d.differs("The server for exec, attach and port-forward listens only on loopback, and no longer on every address.")
	}
}
