// Package spec turns a CRI request into a resolved container: its user, command, signals, limits,
// confinement and mounts. It gives no daemon an order, so both backends get the same answer.
package spec

import (
	"context"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/spec/confine"
	"github.com/criserver/criserver/internal/spec/mounts"
)

// Images finds the images that containers run. It is image.Service.
type Images interface {
	Resolve(ctx context.Context, name string) (*backend.Image, error)
	// Pause pulls the pause image if it is missing.
	Pause(ctx context.Context, handler string) (*backend.Image, error)
}

// Options configure a Resolver.
type Options struct {
	// DaemonName is for errors. Facts returns what the daemon can do.
	DaemonName string
	Facts      func() *backend.Facts
	Images     Images
	ImageFiles backend.ImageFiles
	// CreateMissingHostPaths and CreateHostPathsUnder are the settings of those names.
	CreateMissingHostPaths bool
	CreateHostPathsUnder   []string
	Settings               Settings
}

// Settings are the operator's choices for every container. The zero value is the default.
type Settings struct {
	Rlimits []specs.POSIXRlimit
	// DeviceOwnership gives a container's host devices to the user and group of its security context.
	DeviceOwnership    bool
	IgnoreImageVolumes bool
	SELinux            confine.SELinuxMode
}

// A Resolver resolves requests for one node.
type Resolver struct {
	Limits  Limits
	Confine confine.Node

	options Options
	users   *Users
	links   *mounts.ImageLinks
}

// NewResolver looks at what the kernel offers.
func NewResolver(options Options) (*Resolver, error) {
	node, err := confine.Probe(options.Settings.SELinux)
	if err != nil {
		return nil, err
	}
	return &Resolver{
		Limits: ProbeLimits(), Confine: node, options: options,
		users: NewUsers(options.ImageFiles.Accounts), links: mounts.NewImageLinks(options.ImageFiles),
	}, nil
}

// Pod is what a container takes from its pod.
type Pod struct {
	*backend.Pod
	SELinux confine.Labels
	// Mounts are the pod's files and /dev/shm. A container gets those that it does not ask for itself.
	Mounts []*runtimeapi.Mount
}
