package check

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/cniconf"
	"github.com/criserver/criserver/internal/config"
	"github.com/criserver/criserver/internal/crilog"
	"github.com/criserver/criserver/internal/spec"
	"github.com/criserver/criserver/internal/spec/confine"
)

// settings says where this node cannot do what a setting for its pods asks. facts is nil without a daemon.
func (r *Report) settings(node Node, facts *backend.Facts) {
	if facts == nil {
		facts = &backend.Facts{}
	}
	r.ulimits(node)
	r.selinux(node, facts)
	r.cniTemplate(node)
	r.volatileLayers(node)
	if node.Config.IgnoreImageVolumes && facts.ForcesImageVolumes {
		r.add("image-volumes", Warning, "Unset ignore-image-volumes, or use the containerd backend.", "%s", spec.ImageVolumesForced)
	}
	if size := node.Config.MaxLogLineSize; size == 0 || size > crilog.LineCeiling {
		r.add("log-lines", Note, "", "a line is still cut at %d MiB, whatever max-log-line-size says", crilog.LineCeiling>>20)
	}
}

func (r *Report) ulimits(node Node) {
	const check, fix = "ulimits", "Change default-ulimits, or the node."
	rlimits := node.Config.Rlimits()
	if len(rlimits) == 0 {
		return
	}
	var kernel spec.RlimitCeilings
	text, _ := node.read("/proc/sys/fs/nr_open")
	kernel.OpenFiles, _ = strconv.ParseUint(strings.TrimSpace(text), 10, 64)
	if _, err := kernel.Fit(rlimits); err != nil {
		r.add(check, Error, fix, "no container can be created: %v", err)
	} else if _, err := node.Rlimits.Fit(rlimits); err != nil {
		r.add(check, Warning, fix, "no container can be created, unless the server has higher limits than this command: %v", err)
	} else {
		r.ok(check, "containers get %s", strings.Join(node.Config.DefaultUlimits, ", "))
	}
}

func (r *Report) selinux(node Node, facts *backend.Facts) {
	const check = "selinux"
	selinux := confine.SELinux{Mode: confine.SELinuxMode(node.Config.SELinux), InKernel: node.SELinux}
	switch kernelErr, daemonErr := selinux.CheckKernel(), selinux.CheckDaemon(facts); {
	case kernelErr != nil:
		r.add(check, Error, "Boot the node with SELinux, or change the setting.", "the server would not start: %v", kernelErr)
	case daemonErr != nil:
		r.add(check, Error, "Change daemon.json, or the setting.", "the server would not be ready: %v", daemonErr)
	case !node.SELinux:
	case selinux.Mode == confine.SELinuxOff:
		r.add(check, Note, "", "the kernel has SELinux, but selinux is off, so new pods get no labels")
	case !facts.IgnoresSELinux:
		r.ok(check, "pods get SELinux labels")
	}
}

// cniTemplate only says whether the template is in use. A bad one does not load, and cni looks for its plugins.
func (r *Report) cniTemplate(node Node) {
	const check = "cni-template"
	template := node.Config.CNIConfTemplate
	if template == "" {
		return
	}
	switch file, _, _ := cniconf.Read(node.Root + "/" + node.Config.CNIConfDir); {
	case file == "":
		r.add(check, Note, "", "the pod network is not ready until kubelet or pod-cidr gives the node's CIDR, and %s is written from %s", cniconf.RenderedFile, template)
	case strings.HasSuffix(file, "/"+cniconf.RenderedFile):
		r.ok(check, "%s was written from a template; to apply an edit of %s, delete that file and restart criserver", cniconf.RenderedFile, template)
	default:
		r.add(check, Note, "", "%s is not used, because %s holds another configuration", template, node.Config.CNIConfDir)
	}
}

func (r *Report) volatileLayers(node Node) {
	if node.Config.Backend != config.Containerd || !node.Config.VolatileLayers {
		return
	}
	release, _ := node.read("/proc/sys/kernel/osrelease")
	var major, minor int
	if _, err := fmt.Sscanf(release, "%d.%d", &major, &minor); err == nil && (major < 5 || major == 5 && minor < 10) {
		r.add("volatile-layers", Note, "", "writable layers are not volatile, which needs Linux 5.10, so a container's end waits for the disk")
	}
}
