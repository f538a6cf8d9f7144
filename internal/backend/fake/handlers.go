package fake

import (
	"maps"
	"slices"

	"github.com/criserver/criserver/internal/backend"
)

// SetHandlers implements backend.Daemon.
func (b *Backend) SetHandlers(handlers backend.Handlers) (former backend.Handlers) {
	b.daemon.mu.Lock()
	defer b.daemon.mu.Unlock()
	former, b.handlers = b.handlers, handlers
	return former
}

// describeHandlers lists the configured handlers, beside runc and SandboxedHandler.
func (b *Backend) describeHandlers() (handlers []backend.Handler) {
	entries := map[string]backend.HandlerEntry{backend.RuncHandler: {}, SandboxedHandler: {Runtime: backend.HandlerRuntime{Type: SandboxedHandler}}}
	maps.Copy(entries, b.handlers.Entries)
	for _, name := range slices.Sorted(maps.Keys(entries)) {
		entry := entries[name]
		handler := backend.Handler{
			Name: name, Resolved: name, Runtime: entry.Runtime, Settings: entry.Settings, Sandboxed: entry.Runtime.Type == SandboxedHandler,
		}
		if name != "" {
			handlers = append(handlers, handler)
		}
		if name == b.handlers.DefaultName(backend.RuncHandler) {
			handler.Name = ""
			handlers = slices.Insert(handlers, 0, handler)
		}
	}
	return handlers
}
