package runtime

import (
	"context"
	"slices"

	"github.com/sirupsen/logrus"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/proto/statev1"
)

// SetHandlers replaces the runtime handlers, and probes them. It changes nothing if the default would be off.
// While the daemon is away they are taken unseen, and the next connection probes them.
func (s *Service) SetHandlers(ctx context.Context, handlers backend.Handlers) error {
	unlock, err := s.connecting.Exclusive(ctx)
	if err != nil {
		return err
	}
	defer unlock()
	ctx, cancel := context.WithTimeout(ctx, supervisorLimit)
	defer cancel()

	former := s.backend.SetHandlers(handlers)
	facts, err := s.backend.Connect(ctx)
	if err != nil && s.backend.Ping(ctx) != nil && ctx.Err() == nil {
		return nil
	}
	if err == nil {
		_, err = facts.RequireHandler("")
	}
	if err == nil {
		err = s.learn(facts)
	}
	if err != nil {
		s.backend.SetHandlers(former)
		_, _ = s.backend.Connect(ctx) // The backend keeps what it last probed, such as the snapshotter for pulls.
	}
	return err
}

// logHandlerFaults logs each fault once, however often the daemon is probed.
func logHandlerFaults(former, current *backend.Facts) {
	for _, fault := range current.HandlerFaults {
		if !slices.Contains(former.HandlerFaults, fault) {
			logrus.Warn(fault.Problem, " ", fault.Fix)
		}
	}
}

// keepRuntime is what a pod's record holds of its handler.
func keepRuntime(handler backend.Handler) *statev1.Runtime {
	runtime := handler.Runtime
	return &statev1.Runtime{
		Handler: handler.Resolved, HadSettings: !handler.Settings.IsZero(),
		Type: runtime.Type, Shim: runtime.Shim, Binary: runtime.Binary, Options: runtime.Options, Snapshotter: runtime.Snapshotter,
		Sandboxed: handler.Sandboxed, RecursiveReadOnly: handler.RecursiveReadOnly, UserNamespaces: handler.UserNamespaces,
	}
}

// handlerOf returns the handler for a pod's next container: the runtime that the pod started with, and the
// settings that its handler has now.
func (s *Service) handlerOf(v *podView) (backend.Handler, error) {
	facts, kept := s.daemon.Facts(), v.GetRuntime()
	if kept == nil {
		return s.handlerOfOldPod(facts, v)
	}
	handler := backend.Handler{
		Name: kept.GetHandler(), Resolved: kept.GetHandler(),
		Runtime: backend.HandlerRuntime{
			Type: kept.GetType(), Shim: kept.GetShim(), Binary: kept.GetBinary(), Options: kept.GetOptions(), Snapshotter: kept.GetSnapshotter(),
		},
		Sandboxed: kept.GetSandboxed(), RecursiveReadOnly: kept.GetRecursiveReadOnly(), UserNamespaces: kept.GetUserNamespaces(),
	}
	current, known := facts.Handler(handler.Name)
	entry, configured := facts.Entries[handler.Name]
	switch {
	case known && current.Resolved == handler.Name:
		handler.Settings = current.Settings
		if current.Runtime == handler.Runtime { // Its programs may have been upgraded.
			handler.RecursiveReadOnly, handler.UserNamespaces = current.RecursiveReadOnly, current.UserNamespaces
		}
	case configured:
		handler.Settings = entry.Settings
	case kept.GetHadSettings():
		// Going on without them could give a container the node's devices, or drop its seccomp profile.
		return handler, errclass.WrongState.Errorf("the pod's runtime handler %q is no longer configured, and a new container would lack its settings (restore the handler, or delete the pod)", handler.Name)
	}
	return handler, nil
}

// handlerOfOldPod is for a record from before a default could be named, when it was runc or the entry "".
func (s *Service) handlerOfOldPod(facts *backend.Facts, v *podView) (backend.Handler, error) {
	name := v.GetHandler()
	if usual, known := facts.Handler(name); name == "" && (!known || usual.Resolved != "") {
		name = backend.RuncHandler
	}
	handler, err := facts.RequireHandler(name)
	if entry, configured := facts.Entries[v.GetHandler()]; configured {
		handler.Settings = entry.Settings
	}
	if p := s.pods.ByKey(v.GetKey()); p != nil && p.pauseSandboxed.Load() {
		handler.Sandboxed = true
	}
	return handler, err
}
