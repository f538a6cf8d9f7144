package check

import (
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/config"
)

func (r *Report) cgroups(node Node) {
	const check = "cgroups"
	required := []string{"cpu", "cpuset", "memory", "pids"}
	var present []string
	if controllers, err := node.read("/sys/fs/cgroup/cgroup.controllers"); err == nil {
		present = strings.Fields(controllers)
		r.ok(check, "cgroup v2")
	} else {
		required = append(required, "cpuacct")
		for _, mount := range node.mounts() {
			if mount.FSType == "cgroup" {
				present = append(present, strings.Split(mount.VFSOptions, ",")...)
			}
		}
		r.add(check, Warning, "Boot with systemd.unified_cgroup_hierarchy=1, or set failCgroupV1: false for kubelet.",
			"cgroup v1: there are no pressure figures, swap limits for pods or unified keys, and kubelet 1.35 and newer refuses it by default")
	}
	missing := slices.DeleteFunc(slices.Clone(required), func(name string) bool { return slices.Contains(present, name) })
	if len(missing) > 0 {
		r.add("controllers", Error, "Enable them on the kernel's command line, as in cgroup_enable=memory, or delegate them to this node's cgroup.",
			"kubelet needs these cgroup controllers: %s", strings.Join(missing, ", "))
	} else {
		r.ok("controllers", "%s", strings.Join(required, ", "))
	}
	if !slices.Contains(present, "hugetlb") {
		r.add("controllers", Note, "", "there is no hugetlb controller, so huge pages cannot be limited")
	}
}

func (r *Report) cgroupDriver(node Node, facts *backend.Facts) {
	const check = "cgroup-driver"
	saved, err := node.SavedDriver()
	if err != nil {
		r.add("state", Error, "Run this as root, with the criserver release that last ran here or a newer one.", "the saved state cannot be read: %v", err)
	}
	hasSystemd := node.exists("/run/systemd/system")
	wanted := node.Config.CgroupDriver
	driver, source := backend.Cgroupfs, "since systemd does not run here"
	useSystemd := "Set cgroup-driver: systemd, once the node has no pods."
	useCgroupfs := "Set cgroup-driver: cgroupfs."
	switch {
	case node.Config.Backend == config.Docker && facts == nil:
		return
	case node.Config.Backend == config.Docker:
		driver, source = facts.CgroupDriver, "Docker's own"
		useSystemd = `Set "exec-opts": ["native.cgroupdriver=systemd"] in /etc/docker/daemon.json, and restart Docker once the node has no pods.`
		useCgroupfs = `Set "exec-opts": ["native.cgroupdriver=cgroupfs"] in /etc/docker/daemon.json.`
		if wanted != "" && wanted != driver {
			r.add(check, Error, "Unset cgroup-driver, or change native.cgroupdriver in /etc/docker/daemon.json.", "cgroup-driver is %s, but Docker uses %s", wanted, driver)
			return
		}
	case wanted != "":
		driver, source = wanted, "as configured"
	case saved != "":
		driver, source = saved, "saved by an earlier run"
	case hasSystemd:
		driver, source = backend.Systemd, "since systemd runs here"
	}
	switch {
	case driver == backend.Systemd && !hasSystemd:
		r.add(check, Error, useCgroupfs, "systemd (%s), but systemd does not run here", source)
	case driver == backend.Cgroupfs && hasSystemd:
		r.add(check, Warning, useSystemd, "cgroupfs (%s), so systemd and the runtime each manage cgroups without knowing of the other", source)
	default:
		r.ok(check, "%s (%s)", driver, source)
	}
	if kubelet := node.kubeletConfig().CgroupDriver; kubelet != "" && kubelet != driver {
		r.add(check, Warning, "Set cgroupDriver: "+driver+" in "+node.kubeletConfigFile()+".",
			"kubelet is configured for %s; before 1.31 it does not ask the runtime, and its pods would fail", kubelet)
	}
}

// kubeletSettings are the few of kubelet's settings that bear on a check.
type kubeletSettings struct {
	CgroupDriver string `yaml:"cgroupDriver"`
	FailSwapOn   *bool  `yaml:"failSwapOn"`
}

// kubeletConfigFile is where kubeadm puts it.
func (n Node) kubeletConfigFile() string { return n.KubeletDir + "/config.yaml" }

// kubeletConfig is empty where there is no readable file: kubelet may well be installed later.
func (n Node) kubeletConfig() kubeletSettings {
	var settings kubeletSettings
	text, err := n.read(n.kubeletConfigFile())
	if err != nil || yaml.Unmarshal([]byte(text), &settings) != nil {
		return kubeletSettings{}
	}
	return settings
}
