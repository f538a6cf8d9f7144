package containerd

import (
	"fmt"
	"path/filepath"

	introspectionapi "github.com/containerd/containerd/api/services/introspection/v1"
)

const (
	contentPlugins = "io.containerd.content.v1"
	servicePlugins = "io.containerd.grpc.v1"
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
