package containerd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/containerd/containerd/v2/pkg/kernelversion"
	"github.com/containerd/containerd/v2/plugins"
	"github.com/opencontainers/runtime-spec/specs-go/features"
	"google.golang.org/grpc/codes"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/host/containerdapi"
)

const runcShim = plugins.RuntimeRuncV2

// Handler is a runtime handler, as a RuntimeClass names it. SetHandlers takes all else that one can have.
type Handler struct {
	Name string
	// Type is containerd's runtime type, by default io.containerd.runc.v2.
	Type string
	// Binary is the OCI runtime that io.containerd.runc.v2 runs, by default runc.
	Binary string
	// Snapshotter is by default the backend's.
	Snapshotter string
}

func entriesOf(configured []Handler) (backend.Handlers, error) {
	handlers := backend.Handlers{Entries: map[string]backend.HandlerEntry{}}
	for _, handler := range configured {
		if _, repeated := handlers.Entries[handler.Name]; repeated {
			return handlers, fmt.Errorf("runtime handler %q is configured twice", handler.Name)
		}
		if handler.Binary != "" && cmp.Or(handler.Type, runcShim) != runcShim {
			return handlers, fmt.Errorf("runtime handler %q names a binary, which only the type %s can run", handler.Name, runcShim)
		}
		handlers.Entries[handler.Name] = backend.HandlerEntry{Runtime: backend.HandlerRuntime{Type: handler.Type, Binary: handler.Binary, Snapshotter: handler.Snapshotter}}
	}
	return handlers, nil
}

// SetHandlers implements backend.Daemon.
func (b *Backend) SetHandlers(handlers backend.Handlers) backend.Handlers {
	return *b.handlers.Swap(&handlers)
}

func (b *Backend) withDefaults(runtime backend.HandlerRuntime) backend.HandlerRuntime {
	runtime.Type, runtime.Snapshotter = cmp.Or(runtime.Type, runcShim), cmp.Or(runtime.Snapshotter, b.options.Snapshotter)
	return runtime
}

// snapshotterOf returns where a handler's images are unpacked. A handler that is gone may still have pods,
// and an image is unpacked again for any container that needs it elsewhere.
func (b *Backend) snapshotterOf(name string) string {
	var handler backend.Handler
	if current := b.connection.Load(); current != nil {
		handler = current.handlers[name]
	}
	return b.withDefaults(handler.Runtime).Snapshotter
}

// sandboxed reports whether a runtime's processes may be other than plain processes of this kernel.
func sandboxed(runtime backend.HandlerRuntime) bool {
	binary := filepath.Base(runtime.Binary)
	return runtime.Type != runcShim || backend.IsRunsc(binary) || strings.HasPrefix(binary, "kata") || strings.HasSuffix(binary, "krun")
}

// probePatience keeps a named handler that hangs from holding up the node. The core asks again later.
const probePatience = 5 * time.Second

var errNoAnswer = errors.New("the runtime did not say what it offers")

// probe finds what a handler can do. Only the default is waited for however long it takes.
func probe(ctx context.Context, api *containerdapi.Client, handler *backend.Handler, isDefault bool, snapshotterCapabilities []string) error {
	if !isDefault {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeoutCause(ctx, probePatience, errNoAnswer)
		defer cancel()
	}
	offered, err := askFeatures(ctx, api, handler.Runtime)
	if err != nil {
		return err
	}
	handler.Answered = offered.OCIVersionMax != ""
	handler.RecursiveReadOnly = slices.Contains(offered.MountOptions, "rro") && kernelAtLeast(5, 12)
	handler.UserNamespaces = mapsIDs(offered.Linux) && slices.Contains(snapshotterCapabilities, "remap-ids")
	return nil
}

// lacksOf words what a handler cannot do.
func lacksOf(handler backend.Handler) (lacks []string) {
	if !handler.RecursiveReadOnly {
		lacks = append(lacks, "Recursive read-only mounts need Linux 5.12, and runc 1.1 or crun 1.8.6.")
	}
	if !handler.UserNamespaces {
		lacks = append(lacks, "User namespaces need containerd 2.0, runc 1.2 or crun 1.9, and a snapshotter that maps IDs (overlayfs on Linux 5.19).")
	}
	return lacks
}

// askFeatures asks the OCI runtime what it offers. One that does not say offers nothing.
func askFeatures(ctx context.Context, api *containerdapi.Client, runtime backend.HandlerRuntime) (*features.Features, error) {
	options, err := shimOptions(runtime, nil)
	if err != nil {
		return nil, err
	}
	info, err := api.RuntimeInfo(ctx, cmp.Or(runtime.Shim, runtime.Type), options)
	if err == nil {
		if offered, ok := info.Features.(*features.Features); ok {
			return offered, nil
		}
	}
	if containerdapi.Code(err) == codes.Unavailable {
		return nil, containerdapi.Failure("probe the runtime "+runtime.Type, err)
	}
	if runtime.Type != runcShim {
		return &features.Features{}, context.Cause(ctx)
	}
	offered := runFeaturesCommand(ctx, cmp.Or(runtime.Binary, "runc"))
	return offered, context.Cause(ctx)
}

func mapsIDs(linux *features.Linux) bool {
	if linux == nil || linux.MountExtensions == nil || linux.MountExtensions.IDMap == nil {
		return false
	}
	enabled := linux.MountExtensions.IDMap.Enabled
	return enabled != nil && *enabled && slices.Contains(linux.Namespaces, "user")
}

func kernelAtLeast(major, minor uint64) bool {
	newEnough, err := kernelversion.GreaterEqualThan(kernelversion.KernelVersion{Kernel: major, Major: minor})
	return err == nil && newEnough
}
