package convert

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"github.com/containerd/containerd/v2/plugins"

	"github.com/criserver/criserver/internal/config"
)

const (
	runcHandler   = "runc"
	handlersKey   = "runtime-handlers"
	systemdOption = "SystemdCgroup"
	// The shims for runc that containerd 2.0 removed.
	linuxShim  = "io.containerd.runtime.v1.linux"
	runcV1Shim = "io.containerd.runc.v1"
)

func (r runtime) runsRunc() bool {
	return slices.Contains([]string{"", plugins.RuntimeRuncV2, runcV1Shim, linuxShim}, r.Type)
}

// runtimes returns the plugin's runtimes and the default's name, with the two that 1.x also takes under keys of their own.
func (p *plugin) runtimes() (runtimes map[string]runtime, defaultName string) {
	runtimes = map[string]runtime{}
	maps.Copy(runtimes, p.Containerd.Runtimes)
	defaultName = cmp.Or(p.Containerd.DefaultRuntimeName, runcHandler)
	if p.Containerd.UntrustedRuntime.Type != "" {
		runtimes["untrusted"] = p.Containerd.UntrustedRuntime
	}
	if p.Containerd.DefaultRuntime.Type != "" {
		defaultName = "default"
		runtimes[defaultName] = p.Containerd.DefaultRuntime
	}
	return runtimes, defaultName
}

func (d *draft) convertRuntimes(p *plugin) error {
	runtimes, defaultName := p.runtimes()
	if _, found := runtimes[defaultName]; !found && defaultName != runcHandler {
		return fmt.Errorf("containerd's default_runtime_name is %q, which is not among its runtimes (add it there, or name another)", defaultName)
	}
	d.convertCgroupDriver(p, runtimes, defaultName)
	handlers := map[string]config.Handler{}
	for _, name := range slices.Sorted(maps.Keys(runtimes)) {
		old, newName := dotted("containerd", "runtimes", name), name
		if d.onDocker() && name != runcHandler {
			d.drop(old, runtimes[name].Type, `add it to "runtimes" in Docker's daemon.json`)
			continue
		}
		if err := checkHandler(name, config.Handler{}); err != nil && name == defaultName {
			newName = "" // No RuntimeClass can name it, but it can still serve the pods that name none.
		} else if err != nil {
			d.drop(old, runtimes[name].Type, err.Error())
			continue
		}
		handler := d.convertRuntime(p, name, runtimes[name])
		// To leave out a base spec or a handler would run its pods with less confinement, or not at all.
		if err := checkHandler(newName, handler); err != nil {
			return fmt.Errorf("containerd's %s cannot be carried over until this is fixed: %w", old, err)
		}
		if name != runcHandler || !reflect.ValueOf(handler).IsZero() {
			handlers[newName] = handler
		}
		if name == defaultName && name != runcHandler {
			d.settings["default-runtime-handler"] = newName
		}
	}
	text, err := json.Marshal(handlers)
	d.settings[handlersKey] = string(text)
	return err
}

func checkHandler(name string, handler config.Handler) error {
	text, err := json.Marshal(map[string]config.Handler{name: handler})
	if err != nil {
		return err
	}
	return check(handlersKey, string(text))
}

func (d *draft) convertRuntime(p *plugin, name string, r runtime) config.Handler {
	handler := config.Handler{NoHostDevices: r.NoHostDevices, AllDevicesAllowed: r.AllDevicesAllowed, CgroupWritable: r.CgroupWritable}
	if len(r.PodAnnotations) > 0 {
		handler.PodAnnotations = r.PodAnnotations
	}
	if len(r.ContainerAnnotations) > 0 {
		handler.ContainerAnnotations = r.ContainerAnnotations
	}
	if d.onDocker() {
		return handler
	}
	handler.RuntimePath, handler.BaseRuntimeSpec = fromRoot(r.Path), fromRoot(r.BaseRuntimeSpec)
	if snapshotter := cmp.Or(r.Snapshotter, p.RuntimePlatforms[name].Snapshotter); snapshotter != p.snapshotter() {
		handler.Snapshotter = snapshotter
	}
	options := r.Options
	if r.runsRunc() {
		options = p.runcOptions(r)
		handler.Binary = show(options["BinaryName"])
		delete(options, "BinaryName")
		delete(options, systemdOption)
	} else {
		handler.Type = r.Type
	}
	if r.Type == linuxShim || r.Type == runcV1Shim {
		d.differs("The handler %s runs under the shim %s, and no longer under %s.", name, plugins.RuntimeRuncV2, r.Type)
	}
	handler.Options = d.acceptedOptions(name, handler.Type, options)
	return handler
}

// runcOptionNames maps the spellings that containerd reads, in lower case, to criserver's. The last two are the v1 shim's.
var runcOptionNames = map[string]string{
	"binaryname": "BinaryName", "root": "Root", "nopivotroot": "NoPivotRoot", "nonewkeyring": "NoNewKeyring",
	"shimcgroup": "ShimCgroup", "iouid": "IoUid", "iogid": "IoGid", "systemdcgroup": systemdOption,
	"runtime": "BinaryName", "runtimeroot": "Root",
}

// runcOptions returns the options that have a value, and SystemdCgroup if it is given at all.
func (p *plugin) runcOptions(r runtime) map[string]any {
	options := map[string]any{}
	if r.Type == linuxShim {
		options = map[string]any{"BinaryName": r.Engine, "Root": r.Root, "NoPivotRoot": p.Containerd.NoPivot, systemdOption: p.SystemdCgroup}
	}
	for name, value := range r.Options {
		// 2.x prints a default beside the file's other spelling of the same option.
		if name = cmp.Or(runcOptionNames[strings.ToLower(name)], name); isZero(show(options[name])) {
			options[name] = value
		}
	}
	maps.DeleteFunc(options, func(name string, value any) bool { return name != systemdOption && isZero(show(value)) })
	return options
}

// acceptedOptions drops each option that criserver refuses, which are those that never reached the shim.
func (d *draft) acceptedOptions(name, shim string, options map[string]any) (accepted map[string]any) {
	for _, key := range slices.Sorted(maps.Keys(options)) {
		trial := config.Handler{Type: shim, Options: map[string]any{key: options[key]}}
		if path, found := options["ConfigPath"]; found && shim != "" {
			trial.Options["ConfigPath"] = path
		}
		if err := checkHandler("", trial); err != nil {
			_, reason, _ := strings.Cut(err.Error(), "options: ")
			d.drop(dotted("containerd", "runtimes", name, "options", key), unlessSecret(key, show(options[key])), cmp.Or(reason, err.Error()))
			continue
		}
		if accepted == nil {
			accepted = map[string]any{}
		}
		accepted[key] = options[key]
	}
	return accepted
}

// convertCgroupDriver takes the default runtime's driver, or failing that the first other one's, as the plugin does for kubelet.
func (d *draft) convertCgroupDriver(p *plugin, runtimes map[string]runtime, defaultName string) {
	if d.onDocker() {
		return
	}
	var driver string
	for _, name := range slices.Insert(slices.Sorted(maps.Keys(runtimes)), 0, defaultName) {
		if !runtimes[name].runsRunc() {
			continue
		}
		value, isSet := p.runcOptions(runtimes[name])[systemdOption]
		systemd, _ := strconv.ParseBool(show(value))
		its := "cgroupfs"
		if systemd {
			its = "systemd"
		}
		if driver == "" {
			driver = its
		} else if isSet && its != driver {
			d.drop(dotted("containerd", "runtimes", name, "options", systemdOption), show(value), "all handlers have the node's cgroup-driver, which is "+driver)
		}
	}
	d.settings["cgroup-driver"] = driver
	if driver == "cgroupfs" {
		d.differs("The cgroup driver stays cgroupfs, which kubelet 1.31 and newer takes from criserver: if kubelet's cgroupDriver is systemd, set cgroup-driver to that.")
	}
}
