package docker

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
)

// SetHandlers implements backend.Daemon.
func (b *Backend) SetHandlers(handlers backend.Handlers) backend.Handlers {
	return *b.handlers.Swap(&handlers)
}

// describeHandlers lists the runtimes of daemon.json, each with the settings of the entry of its name.
func (d *daemon) describeHandlers(configured backend.Handlers) (handlers []backend.Handler, faults []backend.HandlerFault) {
	name := configured.DefaultName(d.info.DefaultRuntime)
	if configured.Default == "" {
		// Docker chooses for each pod, so that a reload of daemon.json takes effect without ours.
		standard := d.handler(d.info.DefaultRuntime)
		if _, listed := d.info.Runtimes[name]; !listed {
			name = ""
		}
		standard.Name, standard.Resolved, standard.Runtime.Type, standard.Settings = "", name, "", configured.Entries[name].Settings
		handlers = append(handlers, standard)
	} else if _, listed := d.info.Runtimes[name]; listed {
		standard := d.handler(name)
		standard.Name, standard.Settings = "", configured.Entries[name].Settings
		handlers = append(handlers, standard)
	} else {
		faults = append(faults, backend.HandlerFault{
			Handler: name, Default: true,
			Problem: fmt.Sprintf("The default runtime handler %q is off: Docker has no such runtime.", name),
			Fix:     `Add it to "runtimes" in daemon.json and reload Docker and criserver, or change default-runtime-handler.`,
		})
	}
	for _, name := range slices.Sorted(maps.Keys(d.info.Runtimes)) {
		// Docker 20.10 still lists containerd's first shim, which containerd 2 no longer has.
		if name != "io.containerd.runtime.v1.linux" {
			handler := d.handler(name)
			handler.Settings = configured.Entries[name].Settings
			handlers = append(handlers, handler)
		}
	}

	for _, name := range slices.Sorted(maps.Keys(configured.Entries)) {
		if i := slices.IndexFunc(handlers, func(h backend.Handler) bool { return h.Name == name }); i >= 0 {
			faults = append(faults, d.unmetSettings(handlers[i])...)
		} else if name != configured.Default && name != "" {
			faults = append(faults, backend.HandlerFault{
				Handler: name, Problem: fmt.Sprintf("Runtime handler %q is off: Docker has no such runtime.", name),
				Fix: `Add it to "runtimes" in daemon.json and reload Docker and criserver, or remove it from runtime-handlers.`,
			})
		}
	}
	return handlers, faults
}

// unmetSettings foretells the refusals of the containers that a handler's settings would change.
func (d *daemon) unmetSettings(handler backend.Handler) (faults []backend.HandlerFault) {
	refused := func(unmet bool, containers, fix string) {
		if unmet {
			faults = append(faults, backend.HandlerFault{
				Handler: handler.Name, Problem: fmt.Sprintf("Runtime handler %q refuses %s.", handler.Name, containers), Fix: fix,
			})
		}
	}
	settings := handler.Settings
	refused(len(settings.PodAnnotations)+len(settings.ContainerAnnotations) > 0 && !d.has(apiAnnotations),
		"containers with annotations to pass on", "Use Docker 24, or the containerd backend.")
	refused(settings.CgroupWritable && !d.has(apiWritableCgroups),
		"unprivileged containers, because of cgroup-writable", "Use Docker 28, or the containerd backend.")
	refused(settings.NoHostDevices && handler.Sandboxed,
		"privileged containers, because Docker cannot keep the node's devices out of a sandbox", "Use the containerd backend.")
	return faults
}

// inPauseRuntime returns the request with the runtime of its pod's pause container. That is the only place that
// says which one Docker chose as its default then.
func (b *Backend) inPauseRuntime(ctx context.Context, d *daemon, c *backend.Container) (*backend.Container, error) {
	if c.Pod.Handler.Runtime.Type != "" && !c.Pod.RuntimeAssumed {
		return c, nil
	}
	var runtime *string
	if cached := b.containers.peek(c.Pod.PauseID); cached != nil {
		runtime = cached.runtime.Load()
	}
	if runtime == nil {
		pause, err := d.inspect(ctx, c.Pod.PauseID)
		if err != nil {
			return nil, fmt.Errorf("read the runtime of the pod's pause container: %w", err)
		}
		runtime = &pause.HostConfig.Runtime
	}
	request, pod := *c, *c.Pod
	request.Pod, pod.Handler.Runtime.Type = &pod, *runtime
	if pod.RuntimeAssumed {
		pod.Handler.Sandboxed = !d.runsOnHost(*runtime)
	}
	return &request, nil
}

// explainUnknownRuntime is for a runtime that has left daemon.json since the core looked.
func explainUnknownRuntime(runtime string, err error) error {
	if errclass.Mentions(err, "nknown runtime specified", "unknown or invalid runtime name") {
		return errclass.Invalid.Errorf("runtime_handler: Docker has no runtime %q; add it to runtimes in daemon.json", runtime)
	}
	return err
}
