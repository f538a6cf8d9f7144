package ocispec

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"sync"

	"github.com/containerd/containerd/v2/contrib/apparmor"
	"github.com/containerd/containerd/v2/contrib/seccomp"
	"github.com/containerd/containerd/v2/pkg/oci"
	specs "github.com/opencontainers/runtime-spec/specs-go"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
)

// defaultAppArmorProfile names our copy of containerd's default profile.
const defaultAppArmorProfile = "criserver-default"

// loadingAppArmor keeps a burst of first containers from each running the profile compiler.
var loadingAppArmor sync.Mutex

func confine(spec *specs.Spec, security backend.Security) error {
	spec.Process.Capabilities = &specs.LinuxCapabilities{
		Bounding:  slices.Clone(security.Capabilities),
		Effective: slices.Clone(security.Capabilities),
		Permitted: slices.Clone(security.Capabilities),
		// The kernel raises only inheritable capabilities into the ambient set.
		Inheritable: slices.Clone(security.Ambient),
		Ambient:     slices.Clone(security.Ambient),
	}
	spec.Process.SelinuxLabel = security.ProcessLabel
	spec.Linux.MountLabel = security.MountLabel
	if err := setSeccomp(spec, security.Seccomp); err != nil {
		return err
	}
	return setAppArmor(spec, security.AppArmor)
}

// setSeccomp must follow the capabilities, on which the default profile depends.
func setSeccomp(spec *specs.Spec, profile backend.Profile) error {
	switch profile.Type {
	case runtimeapi.SecurityProfile_RuntimeDefault:
		spec.Linux.Seccomp = seccomp.DefaultProfile(spec)
	case runtimeapi.SecurityProfile_Localhost:
		spec.Linux.Seccomp = &specs.LinuxSeccomp{}
		if err := json.Unmarshal([]byte(profile.Localhost), spec.Linux.Seccomp); err != nil {
			return errclass.Invalid.Errorf("security_context.seccomp: the profile is not an OCI seccomp profile: %w", err)
		}
		// runc would take such a profile for none at all.
		if spec.Linux.Seccomp.DefaultAction == "" {
			return errclass.Invalid.Errorf("security_context.seccomp: the profile has no defaultAction")
		}
	case runtimeapi.SecurityProfile_Unconfined:
	}
	return nil
}

func setAppArmor(spec *specs.Spec, profile backend.Profile) error {
	switch profile.Type {
	case runtimeapi.SecurityProfile_RuntimeDefault:
		loadingAppArmor.Lock()
		defer loadingAppArmor.Unlock()
		if err := apparmor.LoadDefaultProfile(defaultAppArmorProfile); err != nil {
			return fmt.Errorf("load the default AppArmor profile: %w", err)
		}
		spec.Process.ApparmorProfile = defaultAppArmorProfile
	case runtimeapi.SecurityProfile_Localhost:
		spec.Process.ApparmorProfile = profile.Localhost
	case runtimeapi.SecurityProfile_Unconfined:
	}
	return nil
}

// grantPrivilege also lifts a base spec's profiles, which hold for the other containers that ask for none.
func grantPrivilege(ctx context.Context, spec *specs.Spec, settings backend.HandlerSettings) error {
	spec.Linux.MaskedPaths, spec.Linux.ReadonlyPaths = nil, nil
	spec.Linux.Seccomp, spec.Process.ApparmorProfile = nil, ""
	grant := oci.Compose(oci.WithWriteableSysfs, oci.WithWriteableCgroupfs)
	switch {
	case !settings.NoHostDevices:
		grant = oci.Compose(grant, oci.WithHostDevices, oci.WithAllDevicesAllowed)
	case settings.AllDevicesAllowed:
		grant = oci.Compose(grant, oci.WithAllDevicesAllowed)
	}
	if err := grant(ctx, nil, nil, spec); err != nil {
		return fmt.Errorf("list the node's devices for a privileged container: %w", err)
	}
	return nil
}
