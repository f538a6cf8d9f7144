package containerd

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"

	introspectionapi "github.com/containerd/containerd/api/services/introspection/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
)

const (
	snapshotterPlugins = "io.containerd.snapshotter.v1"
	contentPlugins     = "io.containerd.content.v1"
	servicePlugins     = "io.containerd.grpc.v1"
)

type pluginList []*introspectionapi.Plugin

// find returns a plugin that has started, or says why there is none.
func (plugins pluginList) find(kind, id string) (*introspectionapi.Plugin, error) {
	for _, plugin := range plugins {
		if plugin.GetType() != kind || plugin.GetID() != id {
			continue
		}
		if plugin.GetInitErr() != nil {
			return nil, fmt.Errorf("containerd's plugin %s.%s did not start: %s", kind, id, plugin.GetInitErr().GetMessage())
		}
		return plugin, nil
	}
	return nil, fmt.Errorf("containerd has no plugin %s.%s", kind, id)
}

// snapshotDir is where a snapshotter keeps its layers. Not every one says so.
func (plugins pluginList) snapshotDir(snapshotter *introspectionapi.Plugin) string {
	if root := snapshotter.GetExports()["root"]; root != "" {
		return root
	}
	if store, err := plugins.find(contentPlugins, "content"); err == nil && store.GetExports()["root"] != "" {
		return filepath.Dir(store.GetExports()["root"])
	}
	return defaultDataDir
}

func (b *Backend) probe(ctx context.Context, daemon *connection) (*backend.Facts, error) {
	version, err := daemon.Version(ctx)
	if err != nil {
		return nil, failure("connect to "+b.socket, err)
	}
	reply, err := daemon.IntrospectionService().Plugins(ctx)
	if err != nil {
		return nil, failure("list containerd's plugins", err)
	}
	plugins := pluginList(reply.GetPlugins())
	_, err = plugins.find(servicePlugins, "cri")
	daemon.criPlugin, daemon.probed = err == nil, map[string]backend.Handler{}

	facts := &backend.Facts{Version: version.Version, APIVersion: "v1", KeepsContainers: true, MountOptions: true}
	for _, name := range slices.Sorted(maps.Keys(b.handlers)) {
		handler := b.handlers[name]
		snapshotter, err := plugins.find(snapshotterPlugins, handler.Snapshotter)
		if err != nil && name == "" {
			return nil, errclass.Unavailable.Errorf("%w (choose another snapshotter)", err)
		}
		if err != nil {
			facts.Lacks = append(facts.Lacks, fmt.Sprintf("Runtime handler %q is off: %v.", name, err))
			continue
		}
		probed, lacks, err := handler.probe(b.scope(ctx), daemon, snapshotter.GetCapabilities())
		if errors.Is(err, errNoAnswer) {
			facts.Incomplete = true
			if earlier := b.current.Load(); earlier != nil && earlier.probed[name].Name == name {
				probed = earlier.probed[name]
			}
			facts.Lacks = append(facts.Lacks, fmt.Sprintf("Runtime handler %q is slow to say which features it has.", name))
		} else if err != nil {
			return nil, err
		}
		daemon.probed[name] = probed
		facts.Handlers = append(facts.Handlers, probed)
		if name == "" {
			facts.ImageDir = plugins.snapshotDir(snapshotter)
			facts.LayerDir = facts.ImageDir
			facts.UserNamespacesHostNetwork = probed.UserNamespaces && probed.RecursiveReadOnly
			facts.Lacks = append(facts.Lacks, lacks...)
		}
	}
	return facts, nil
}
