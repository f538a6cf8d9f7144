package runtime

import (
	"cmp"
	"context"
	"slices"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/spec/mounts"
)

func (s *Service) resolveMounts(ctx context.Context, v *podView, asked []*runtimeapi.Mount, mountLabel string) ([]*runtimeapi.Mount, error) {
	facts := s.link.Facts()
	handler, _ := facts.Handler(v.GetHandler())
	// A runtime that does not know ID-mapped mounts would ignore the mappings.
	if !handler.UserNamespaces && slices.ContainsFunc(asked, func(m *runtimeapi.Mount) bool { return len(m.GetUidMappings()) > 0 }) {
		return nil, s.noUserNamespaces("mounts.uidMappings", handler)
	}
	if !handler.RecursiveReadOnly && slices.ContainsFunc(asked, (*runtimeapi.Mount).GetRecursiveReadOnly) {
		return nil, errclass.Unsupported.Errorf("mounts.recursive_read_only: runtime handler %q on %s %s cannot do it (that takes Linux 5.12, runc 1.1 or crun, and on Docker Engine 25)",
			handler.Name, s.traits.Name, facts.Version)
	}
	resolver := mounts.Resolver{
		CreateMissing: s.options.CreateMissingHostPaths, CreateUnder: s.options.CreateHostPathsUnder,
		MountLabel: cmp.Or(mountLabel, v.GetMountLabel()),
		ImageID: func(name string) (string, error) {
			image, err := s.options.Images.Resolve(ctx, name)
			if err != nil {
				return "", err
			}
			return image.ID, nil
		},
	}
	return resolver.Resolve(asked)
}
