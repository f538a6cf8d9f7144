package check

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/containerd/containerd/v2/plugins"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/config"
)

const (
	handlersCheck = "runtime-handlers"
	runcShim      = plugins.RuntimeRuncV2
	// daemonPath is the PATH of a service under systemd, with the directory that containerd adds to it.
	daemonPath = "/opt/containerd/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
)

// handlers reports the handlers whose pods would not run. That is an error for the default and for those of
// runtime-handlers, and a warning for the others, which the operator may not mean to use.
func (r *Report) handlers(node Node, facts *backend.Facts) {
	standard, _ := facts.Handler("")
	add := func(handler string, isDefault bool, level Level, fix, message string) {
		finding := Finding{Check: handlersCheck, Level: level, Message: message, Fix: fix}
		r.Findings = append(r.Findings, finding)
		if !isDefault && handler != "" && handler != standard.Resolved {
			r.OnlyForHandler[finding] = handler
		}
	}
	for _, fault := range facts.HandlerFaults {
		add(fault.Handler, fault.Default, Error, fault.Fix, fault.Problem)
	}
	var sound []string
	for _, handler := range facts.Handlers {
		if handler.Name == "" && handler.Resolved != "" {
			continue // It comes again under its name.
		}
		_, configured := node.Config.RuntimeHandlers[handler.Name]
		level, title := Warning, cmp.Or(handler.Name, `""`)
		if handler.Name == standard.Resolved {
			level, title = Error, title+" (the default)"
		} else if configured {
			level = Error
		}
		faults := node.handlerFaults(handler)
		for _, fault := range faults {
			add(handler.Name, false, level, fault.Fix, title+": "+fault.Problem)
		}
		if len(faults) == 0 && !slices.ContainsFunc(facts.HandlerFaults, func(f backend.HandlerFault) bool { return f.Handler == handler.Name }) {
			sound = append(sound, title)
		}
	}
	if len(sound) > 0 {
		r.ok(handlersCheck, "%s", strings.Join(sound, ", "))
	}
}

// handlerFaults looks for the files that a handler names. Docker does not say which shim a runtime has.
func (n Node) handlerFaults(handler backend.Handler) (faults []backend.HandlerFault) {
	fault := func(fix, format string, args ...any) {
		faults = append(faults, backend.HandlerFault{Problem: fmt.Sprintf(format, args...), Fix: fix})
	}
	program := func(role, name, key string) {
		switch fix := "Install it, or give its absolute path in " + key + "."; {
		case name == "":
		case filepath.IsAbs(name):
			if !n.isProgram(name) {
				fault(fix, "its %s %s is missing, or is not executable", role, name)
			}
		case !handler.Answered && !slices.ContainsFunc(filepath.SplitList(os.Getenv("PATH")+":"+daemonPath), func(dir string) bool {
			return n.isProgram(filepath.Join(dir, name))
		}):
			fault(fix, "its %s %s is not on PATH", role, name)
		}
	}
	runtime, settings := handler.Runtime, handler.Settings
	if n.Config.Backend == config.Docker {
		program("binary", runtime.Binary, `"runtimes" of daemon.json`)
	} else {
		program("shim", cmp.Or(runtime.Shim, shimProgram(runtime.Type)), "runtime-path")
		if runtime.Type == runcShim {
			program("binary", cmp.Or(runtime.Binary, "runc"), "binary")
		}
		if file := n.Config.RuntimeHandlers[handler.Name].ConfigPath(); file != "" && !n.exists(file) {
			fault("Create the file, or correct ConfigPath.", "its ConfigPath %s is missing", file)
		}
	}
	if base := settings.BaseSpec; base != nil && base.Process != nil {
		if _, err := n.Rlimits.FitFrom("base-runtime-spec", base.Process.Rlimits); err != nil {
			fault("Change process.rlimits in that file.", "%v", err)
		}
	}
	if settings.CgroupWritable && !n.exists("/sys/fs/cgroup/cgroup.controllers") {
		fault("Boot with systemd.unified_cgroup_hierarchy=1, or unset cgroup-writable.", "cgroup-writable needs cgroup v2")
	}
	return faults
}

// shimProgram names a runtime type's shim as containerd does (BinaryName in its pkg/shim).
func shimProgram(runtimeType string) string {
	parts := strings.Split(runtimeType, ".")
	if filepath.IsAbs(runtimeType) || len(parts) < 2 {
		return runtimeType
	}
	return "containerd-shim-" + strings.Join(parts[len(parts)-2:], "-")
}

func (n Node) isProgram(path string) bool {
	info, err := os.Stat(filepath.Join(n.Root, path))
	return err == nil && info.Mode().IsRegular() && info.Mode()&0o111 != 0
}
