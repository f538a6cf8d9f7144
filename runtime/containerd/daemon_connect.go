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
	for _, name := range slices.Sorted(maps.Keys(b.handlers)) {
		handler := b.handlers[name]
		snapshotter, err := plugins.find(containerdapi.SnapshotterPlugin, handler.Snapshotter)
		if err != nil && name == "" {
			return nil, errclass.Unavailable.Errorf("%w (choose another snapshotter)", err)
		}
		if err != nil {
			facts.Lacks = append(facts.Lacks, fmt.Sprintf("Runtime handler %q is off: %v.", name, err))
			continue
		}
		probed, lacks, err := handler.probe(b.api.Scope(ctx), b.api, snapshotter.GetCapabilities())
		if errors.Is(err, errNoAnswer) {
			facts.Incomplete = true
			if earlier := b.connection.Load(); earlier != nil && earlier.handlers[name].Name == name {
				probed = earlier.handlers[name]
			}
			facts.Lacks = append(facts.Lacks, fmt.Sprintf("Runtime handler %q is slow to say which features it has.", name))
		} else if err != nil {
			return nil, err
		}
		probed.RuntimeType, probed.Snapshotter = handler.Type, handler.Snapshotter
		current.handlers[name] = probed
		facts.Handlers = append(facts.Handlers, probed)
		if name == "" {
			facts.ImageDir = plugins.snapshotDir(snapshotter)
			facts.LayerDir = facts.ImageDir
			facts.UserNamespacesHostNetwork = probed.UserNamespaces && probed.RecursiveReadOnly
			facts.Lacks = append(facts.Lacks, lacks...)
		}
	}
	b.connection.Store(current)
	return facts, nil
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
