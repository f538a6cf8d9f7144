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

	runcoptions "github.com/containerd/containerd/api/types/runc/options"
	"github.com/containerd/containerd/v2/pkg/kernelversion"
	"github.com/opencontainers/runtime-spec/specs-go/features"
	"google.golang.org/grpc/codes"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/host/containerdapi"
)

const runcShim = "io.containerd.runc.v2"

// Handler is a runtime handler, as a RuntimeClass names it.
type Handler struct {
	Name string
	// Type is containerd's runtime type, by default io.containerd.runc.v2.
	Type string
	// Binary is the OCI runtime that io.containerd.runc.v2 runs, by default runc.
	Binary string
	// Snapshotter is by default the backend's.
	Snapshotter string
}

func completeHandlers(configured []Handler, snapshotter string) (map[string]Handler, error) {
	handlers := map[string]Handler{}
	for _, handler := range configured {
		if _, repeated := handlers[handler.Name]; repeated {
			return nil, fmt.Errorf("runtime handler %q is configured twice", handler.Name)
		}
		handler.Type = cmp.Or(handler.Type, runcShim)
		handler.Snapshotter = cmp.Or(handler.Snapshotter, snapshotter)
		if handler.Binary != "" && handler.Type != runcShim {
			return nil, fmt.Errorf("runtime handler %q names a binary, which only the type %s can run", handler.Name, runcShim)
		}
		handlers[handler.Name] = handler
	}
	if _, replaced := handlers[""]; !replaced {
		handlers[""] = Handler{Type: runcShim, Snapshotter: snapshotter}
	}
	return handlers, nil
}

func (b *Backend) handler(name string) (Handler, error) {
	handler, known := b.handlers[name]
	if !known {
		return Handler{}, errclass.Invalid.Errorf("runtime_handler %q is not configured", name)
	}
	return handler, nil
}

// sandboxed reports whether the handler's processes may be other than plain processes of this kernel.
func (h Handler) sandboxed() bool {
	binary := filepath.Base(h.Binary)
	return h.Type != runcShim || strings.HasPrefix(binary, "runsc") || strings.HasPrefix(binary, "kata") || strings.HasSuffix(binary, "krun")
}

// probePatience keeps a named handler that hangs from holding up the node. The core asks again later.
const probePatience = 5 * time.Second

var errNoAnswer = errors.New("the runtime did not say what it offers")

// probe finds what a handler can do, and words what it cannot.
func (h Handler) probe(ctx context.Context, api *containerdapi.Client, snapshotterCapabilities []string) (backend.Handler, []string, error) {
	if h.Name != "" {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeoutCause(ctx, probePatience, errNoAnswer)
		defer cancel()
	}
	offered, err := h.features(ctx, api)
	if err != nil {
		return backend.Handler{Name: h.Name, Sandboxed: h.sandboxed()}, nil, err
	}
	probed := backend.Handler{
		Name:              h.Name,
		Sandboxed:         h.sandboxed(),
		RecursiveReadOnly: slices.Contains(offered.MountOptions, "rro") && kernelAtLeast(5, 12),
		UserNamespaces:    mapsIDs(offered.Linux) && slices.Contains(snapshotterCapabilities, "remap-ids"),
	}
	var lacks []string
	if !probed.RecursiveReadOnly {
		lacks = append(lacks, "Recursive read-only mounts need Linux 5.12, and runc 1.1 or crun 1.8.6.")
	}
	if !probed.UserNamespaces {
		lacks = append(lacks, "User namespaces need containerd 2.0, runc 1.2 or crun 1.9, and a snapshotter that maps IDs (overlayfs on Linux 5.19).")
	}
	return probed, lacks, nil
}

// features asks the OCI runtime what it offers. One that does not say offers nothing.
func (h Handler) features(ctx context.Context, api *containerdapi.Client) (*features.Features, error) {
	var options any
	if h.Type == runcShim {
		options = &runcoptions.Options{BinaryName: h.Binary}
	}
	info, err := api.RuntimeInfo(ctx, h.Type, options)
	if err == nil {
		if offered, ok := info.Features.(*features.Features); ok {
			return offered, nil
		}
	}
	if containerdapi.Code(err) == codes.Unavailable {
		return nil, containerdapi.Failure("probe the runtime "+h.Type, err)
	}
	if h.Type != runcShim {
		return &features.Features{}, context.Cause(ctx)
	}
	offered := runFeaturesCommand(ctx, cmp.Or(h.Binary, "runc"))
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
