package main

import (
	"context"
	"fmt"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/config"
)

// applyHandlers replaces the running server's handlers and its default, or changes nothing.
func (s *server) applyHandlers(ctx context.Context, settings *config.Config) error {
	if err := s.runtime.SetHandlers(ctx, handlersOf(settings)); err != nil {
		return fmt.Errorf("runtime-handlers: %w", err)
	}
	return nil
}

func handlersOf(settings *config.Config) backend.Handlers {
	handlers := backend.Handlers{Default: settings.DefaultRuntimeHandler, Entries: map[string]backend.HandlerEntry{}}
	for name, handler := range settings.RuntimeHandlers {
		entry := backend.HandlerEntry{Settings: backend.HandlerSettings{
			PodAnnotations: handler.PodAnnotations, ContainerAnnotations: handler.ContainerAnnotations,
			NoHostDevices: handler.NoHostDevices, AllDevicesAllowed: handler.AllDevicesAllowed, CgroupWritable: handler.CgroupWritable,
		}}
		if settings.Backend == config.Containerd {
			entry.Settings.BaseSpec = handler.BaseSpec()
			entry.Runtime = backend.HandlerRuntime{
				Type: handler.Type, Shim: handler.RuntimePath, Binary: handler.RuncBinary(), Options: handler.OptionsTOML(), Snapshotter: handler.Snapshotter,
			}
		}
		handlers.Entries[name] = entry
	}
	return handlers
}
