package docker

import (
	"encoding/json"
	"errors"
	"regexp"
	"slices"
	"strings"

	"github.com/docker/docker/api/types/system"
	"github.com/opencontainers/runtime-spec/specs-go/features"
	"github.com/opencontainers/selinux/go-selinux"
	"golang.org/x/sys/unix"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/host/containerdapi"
)

const runtimeFeaturesKey = "org.opencontainers.runtime-spec.features"

// sandboxedRuntimes matches runtimes whose containers are not host processes. Docker cannot tell us.
var sandboxedRuntimes = regexp.MustCompile(`kata|runsc|gvisor|firecracker|krun`)

func (d *daemon) describe(imageDir string, handlers backend.Handlers) *backend.Facts {
	facts := &backend.Facts{
		Version:         d.info.ServerVersion,
		APIVersion:      d.version,
		CgroupDriver:    d.info.CgroupDriver,
		ImageDir:        imageDir,
		LayerDir:        imageDir,
		KeepsContainers: d.info.LiveRestoreEnabled,
		MountOptions:    true,
		Entries:         handlers.Entries,
	}
	// No request or setting keeps an image's VOLUMEs out of a container (merge in moby's daemon/commit.go).
	facts.ForcesImageVolumes = true
	facts.IgnoresSELinux = d.securityOption("selinux") == ""
	facts.Handlers, facts.HandlerFaults = d.describeHandlers(handlers)
	standard, _ := facts.Handler("")

	lacks := func(lacking bool, sentence string) {
		if lacking {
			facts.Lacks = append(facts.Lacks, sentence)
		}
	}
	lacks(true, "User namespaces, ID-mapped mounts, ambient capabilities and NRI need the containerd backend.")
	lacks(!d.has(apiAnnotations), "One shim for a whole pod, which saves memory, needs Docker 24.")
	lacks(!standard.RecursiveReadOnly, "Recursive read-only mounts need Docker 25, runc 1.1 and Linux 5.12.")
	lacks(len(d.info.CDISpecDirs) == 0, "CDI devices that have hooks need Docker 28.2, or Docker 25 with its cdi feature on.")
	lacks(!d.has(apiImageMounts), "Image volumes need Docker 28.")
	lacks(d.spellsOutLayerNames(), "Image volumes at paths of more than about 40 bytes need Docker 29.1.4.")
	lacks(selinux.GetEnabled() && facts.IgnoresSELinux, "SELinux confines containers only with selinux-enabled in daemon.json.")
	lacks(!d.info.LiveRestoreEnabled, "Pods outlive a restart of Docker only with live-restore in daemon.json.")
	return facts
}

func (d *daemon) handler(name string) backend.Handler {
	runtime := d.info.Runtimes[name]
	return backend.Handler{
		Name: name, Resolved: name,
		Runtime:  backend.HandlerRuntime{Type: name, Binary: runtime.Path},
		Answered: runtime.Status[runtimeFeaturesKey] != "",
		// A runtime without a path is a shim of its own.
		Sandboxed:         runtime.Path == "" || sandboxedRuntimes.MatchString(name+" "+runtime.Path),
		RecursiveReadOnly: d.has(apiRecursiveReadOnly) && hasMountOption(runtime, "rro") && hasMountSetattr(),
	}
}

// runsOnHost reports whether a runtime's containers are host processes. An unknown one's may not be.
func (d *daemon) runsOnHost(runtime string) bool {
	handler, known := d.facts.Handler(runtime)
	return known && !handler.Sandboxed
}

func hasMountOption(runtime system.RuntimeWithStatus, option string) bool {
	var offered features.Features
	return json.Unmarshal([]byte(runtime.Status[runtimeFeaturesKey]), &offered) == nil &&
		slices.Contains(offered.MountOptions, option)
}

func hasMountSetattr() bool {
	return !errors.Is(unix.MountSetattr(-1, "", 0, &unix.MountAttr{}), unix.ENOSYS)
}

// securityOption returns an entry such as "name=seccomp,profile=builtin", or "" if the daemon lacks it.
func (d *daemon) securityOption(name string) string {
	for _, option := range d.info.SecurityOptions {
		if first, _, _ := strings.Cut(option, ","); first == "name="+name {
			return option
		}
	}
	return ""
}

func (d *daemon) usesContainerdStore() bool {
	return slices.Contains(d.info.DriverStatus, [2]string{"driver-type", containerdapi.SnapshotterPlugin})
}
