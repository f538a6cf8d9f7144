package confine

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
)

const (
	localhostPrefix  = "localhost/"
	maxSeccompBytes  = 4 << 20
	appArmorProfiles = "/sys/kernel/security/apparmor/profiles"
)

var (
	unconfined     = backend.Profile{Type: runtimeapi.SecurityProfile_Unconfined}
	runtimeDefault = backend.Profile{Type: runtimeapi.SecurityProfile_RuntimeDefault}
)

// legacyField reads a deprecated field. Older clients still send them, and they must not be dropped.
// Reflection avoids the deprecated getters, which the linter refuses.
func legacyField(context proto.Message, name protoreflect.Name) string {
	message := context.ProtoReflect()
	return message.Get(message.Descriptor().Fields().ByName(name)).String()
}

// choose returns the profile that a request names, in the current field or else the deprecated one.
func choose(field string, asked *runtimeapi.SecurityProfile, legacy string, unset backend.Profile) (backend.Profile, error) {
	if asked == nil {
		switch name, isLocal := strings.CutPrefix(legacy, localhostPrefix); {
		case legacy == "":
			return unset, nil
		case legacy == "unconfined":
			return unconfined, nil
		case legacy == "runtime/default", legacy == "docker/default":
			return runtimeDefault, nil
		case isLocal && name != "":
			return backend.Profile{Type: runtimeapi.SecurityProfile_Localhost, Localhost: name}, nil
		}
		return unset, errclass.Invalid.Errorf("%s profile %.256q is not runtime/default, unconfined or localhost/NAME", field, legacy)
	}
	profile := backend.Profile{Type: asked.GetProfileType(), Localhost: strings.TrimPrefix(asked.GetLocalhostRef(), localhostPrefix)}
	if _, known := runtimeapi.SecurityProfile_ProfileType_name[int32(profile.Type)]; !known {
		return unset, errclass.Invalid.Errorf("%s.profile_type has the unknown value %d", field, profile.Type)
	}
	if (profile.Type == runtimeapi.SecurityProfile_Localhost) != (profile.Localhost != "") {
		return unset, errclass.Invalid.Errorf("%s.localhost_ref must be set when profile_type is Localhost, and only then", field)
	}
	return profile, nil
}

func seccomp(asked *runtimeapi.SecurityProfile, legacy string) (backend.Profile, error) {
	profile, err := choose("seccomp", asked, legacy, unconfined)
	if err != nil || profile.Type != runtimeapi.SecurityProfile_Localhost {
		return profile, err
	}
	path := profile.Localhost
	if len(path) >= unix.PathMax { // The deprecated field has not been checked yet.
		return profile, errclass.Invalid.Errorf("seccomp: the profile's path is %d bytes long, and the limit is %d", len(path), unix.PathMax-1)
	}
	if profile.Localhost, err = readSeccomp(path); err != nil {
		return profile, errclass.Invalid.Errorf("seccomp.localhost_ref %s: %w", path, err)
	}
	return profile, nil
}

func readSeccomp(path string) (string, error) {
	if !filepath.IsAbs(path) {
		return "", fmt.Errorf("the path is not absolute")
	}
	info, err := os.Stat(path)
	if err != nil {
		return "", err
	}
	if !info.Mode().IsRegular() || info.Size() > maxSeccompBytes {
		return "", fmt.Errorf("it is not a regular file of at most %d bytes", maxSeccompBytes)
	}
	text, err := os.ReadFile(path)
	if err != nil {
		return "", err
	}
	var profile specs.LinuxSeccomp
	if err := json.Unmarshal(text, &profile); err != nil {
		return "", fmt.Errorf("it is not a seccomp profile: %w", err)
	}
	// With no syscalls either, both daemons would run the container with no filter at all
	// (SetupSeccomp in runc's libcontainer/specconv, and setupSeccomp in moby/profiles).
	if profile.DefaultAction == "" {
		return "", fmt.Errorf("the profile has no defaultAction")
	}
	return string(text), nil
}

func (n Node) appArmor(asked *runtimeapi.SecurityProfile, legacy string, privileged bool) (backend.Profile, error) {
	unset := unconfined
	if n.AppArmor {
		unset = runtimeDefault
	}
	profile, err := choose("apparmor", asked, legacy, unset)
	switch {
	case err != nil, profile == unconfined:
		return profile, err
	case privileged && profile == runtimeDefault:
		return unconfined, nil
	case !n.AppArmor:
		return profile, errclass.Unsupported.Errorf("apparmor: AppArmor is not enabled on this node (enable it, or ask for Unconfined)")
	case profile == runtimeDefault:
		return profile, nil
	}
	loaded, err := os.ReadFile(appArmorProfiles)
	if err != nil {
		return profile, fmt.Errorf("apparmor: list the loaded profiles: %w", err)
	}
	for line := range strings.Lines(string(loaded)) {
		if mode := strings.LastIndex(line, " ("); mode >= 0 && line[:mode] == profile.Localhost {
			return profile, nil
		}
	}
	return profile, errclass.Invalid.Errorf("apparmor.localhost_ref: profile %.256q is not loaded on this node", profile.Localhost)
}
