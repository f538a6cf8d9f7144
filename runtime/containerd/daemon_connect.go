package containerd

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/host/containerdapi"
)

// A connection is what one Connect found out about the daemon. The gRPC client outlives it, because
// replacing that would cut the calls and streams that are under way.
type connection struct {
	// criPlugin is set while containerd's own CRI plugin runs.
	criPlugin bool
	// handlers says what each handler can do, by its name.
	handlers map[string]backend.Handler
}

// Connect implements backend.Daemon.
func (b *Backend) Connect(ctx context.Context) (*backend.Facts, error) {
	version, err := b.api.Version(ctx)
	if err != nil {
		return nil, containerdapi.Failure("connect to "+b.api.Socket, err)
	}
	reply, err := b.api.IntrospectionService().Plugins(ctx)
	if err != nil {
		return nil, containerdapi.Failure("list containerd's plugins", err)
	}
	plugins := pluginList(reply.GetPlugins())
	_, err = plugins.find(servicePlugins, "cri")
	current := &connection{criPlugin: err == nil, handlers: map[string]backend.Handler{}}

	facts := &backend.Facts{Version: version.Version, APIVersion: "v1", KeepsContainers: true, MountOptions: true, PluginOn: current.criPlugin}
	if err := b.describeHandlers(ctx, plugins, facts); err != nil {
		return nil, err
	}
	for _, handler := range facts.Handlers {
		current.handlers[handler.Name] = handler
	}
	b.connection.Store(current)
	return facts, nil
}

// describeHandlers probes the configured handlers and runc, and lists the default first, under the empty name.
func (b *Backend) describeHandlers(ctx context.Context, plugins pluginList, facts *backend.Facts) error {
	configured := b.handlers.Load()
	entries := map[string]backend.HandlerEntry{backend.RuncHandler: {}}
	maps.Copy(entries, configured.Entries)
	for _, name := range slices.Sorted(maps.Keys(entries)) {
		runtime, isDefault := b.withDefaults(entries[name].Runtime), name == configured.DefaultName(backend.RuncHandler)
		if name == "" && !isDefault {
			continue
		}
		snapshotter, err := plugins.find(containerdapi.SnapshotterPlugin, runtime.Snapshotter)
		if fault := faultOf(name, isDefault, runtime, err); fault != nil {
			facts.HandlerFaults = append(facts.HandlerFaults, *fault)
			if isDefault {
				// The node goes on, so that its pods can be stopped, and keeps images in the backend's snapshotter.
				if snapshotter, err = plugins.find(containerdapi.SnapshotterPlugin, b.options.Snapshotter); err != nil {
					return errclass.Unavailable.Errorf("%w (choose another snapshotter)", err)
				}
				facts.ImageDir = plugins.snapshotDir(snapshotter)
			}
			continue
		}
		handler := backend.Handler{Name: name, Resolved: name, Runtime: runtime, Settings: entries[name].Settings, Sandboxed: sandboxed(runtime)}
		handler.Unpack = b.unpackMode(runtime.Snapshotter, snapshotter.GetCapabilities())
		err = probe(b.api.Scope(ctx), b.api, &handler, isDefault, snapshotter.GetCapabilities())
		if errors.Is(err, errNoAnswer) {
			facts.Incomplete = true
			if earlier := b.connection.Load(); earlier != nil && earlier.handlers[name].Runtime == runtime {
				handler.RecursiveReadOnly, handler.UserNamespaces = earlier.handlers[name].RecursiveReadOnly, earlier.handlers[name].UserNamespaces
			}
			facts.Lacks = append(facts.Lacks, fmt.Sprintf("Runtime handler %q is slow to say which features it has.", name))
		} else if err != nil {
			return err
		}
		if name != "" {
			facts.Handlers = append(facts.Handlers, handler)
		}
		if isDefault {
			handler.Name = ""
			facts.Handlers = slices.Insert(facts.Handlers, 0, handler)
			facts.ImageDir = plugins.snapshotDir(snapshotter)
			facts.UserNamespacesHostNetwork = handler.UserNamespaces && handler.RecursiveReadOnly
			facts.Lacks = append(facts.Lacks, lacksOf(handler)...)
		}
	}
	facts.LayerDir, facts.Entries = facts.ImageDir, configured.Entries
	return nil
}

// faultOf says why a handler is off, or returns nil.
func faultOf(name string, isDefault bool, runtime backend.HandlerRuntime, snapshotterErr error) *backend.HandlerFault {
	title := "Runtime handler"
	if isDefault {
		title = "The default runtime handler"
	}
	off := func(reason, fix string) *backend.HandlerFault {
		return &backend.HandlerFault{Handler: name, Default: isDefault, Problem: fmt.Sprintf("%s %q is off: %s.", title, name, reason), Fix: fix}
	}
	switch {
	case runtime.Type == runcShim && backend.IsRunsc(runtime.Binary):
		return off("under runc's shim, runsc hangs when it starts a pod's container", "Give the handler the type io.containerd.runsc.v1 in place of its binary.")
	case snapshotterErr != nil:
		return off(snapshotterErr.Error(), "Set that snapshotter up in containerd, or choose another.")
	}
	return nil
}

// Ping implements backend.Daemon.
func (b *Backend) Ping(ctx context.Context) error {
	_, err := b.api.Version(ctx)
	return containerdapi.Failure("ask containerd for its version", err)
}

func (b *Backend) connected() (*connection, error) {
	if current := b.connection.Load(); current != nil {
		return current, nil
	}
	return nil, errclass.Unavailable.Errorf("not connected to containerd at %s", b.api.Socket)
}
