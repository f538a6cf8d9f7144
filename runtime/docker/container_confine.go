package docker

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/docker/docker/api/types/container"
	"google.golang.org/protobuf/proto"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
)

// setUser names the group too, which stops Docker from adding groups that the image lists.
func setUser(request *container.CreateRequest, user *runtimeapi.LinuxContainerUser) {
	request.User = fmt.Sprintf("%d:%d", user.GetUid(), user.GetGid())
	for _, group := range user.GetSupplementalGroups() {
		if group != user.GetGid() {
			request.HostConfig.GroupAdd = append(request.HostConfig.GroupAdd, strconv.FormatInt(group, 10))
		}
	}
}

// omitDefaultUser names no user where Docker would then choose the same one, and no further group.
// For a named user, Docker mounts the image again on each exec, which is slow (execSetPlatformOpt in
// moby's daemon/exec_linux.go).
func (b *Backend) omitDefaultUser(request *container.CreateRequest, c *backend.Container) {
	root := b.images.rootUser(c.Image.ID)
	if root == nil || c.Image.Config.User != "" || c.User.GetUid() != 0 || c.User.GetGid() != int64(root.Gid) {
		return
	}
	added := slices.Clone(request.HostConfig.GroupAdd)
	for _, group := range root.Sgids {
		if !slices.Contains(c.User.GetSupplementalGroups(), int64(group)) {
			return
		}
		added = slices.DeleteFunc(added, func(other string) bool { return other == strconv.Itoa(group) })
	}
	request.User, request.HostConfig.GroupAdd = "", added
}

func (d *daemon) confine(host *container.HostConfig, security *backend.Security, context *runtimeapi.LinuxContainerSecurityContext) error {
	if len(security.Ambient) > 0 {
		return unsupported("capabilities.add_ambient_capabilities", "Docker cannot set ambient capabilities")
	}
	capabilities, err := d.capabilities(security.Capabilities)
	if err != nil {
		return err
	}
	host.CapDrop, host.CapAdd = []string{"ALL"}, capabilities
	host.ReadonlyRootfs = context.GetReadonlyRootfs()
	if context.GetPrivileged() {
		host.Privileged, host.CgroupnsMode = true, container.CgroupnsModeHost
	}

	seccomp, err := d.seccompOptions(security.Seccomp)
	if err != nil {
		return err
	}
	labels, err := d.selinuxOptions(security.ProcessLabel, context.GetSelinuxOptions())
	if err != nil {
		return err
	}
	noNewPrivileges := []string{"no-new-privileges=" + strconv.FormatBool(context.GetNoNewPrivs())}
	host.SecurityOpt = slices.Concat(noNewPrivileges, seccomp, appArmorOptions(security.AppArmor), labels)
	return nil
}

// capabilities leaves out those that Docker 20.10 does not know (https://github.com/moby/moby/issues/42601),
// if CAP_SYS_ADMIN grants their powers anyway.
func (d *daemon) capabilities(wanted []string) ([]string, error) {
	var known []string
	for _, name := range wanted {
		switch {
		case d.has(apiCurrentCapabilities) || !slices.Contains([]string{"CAP_BPF", "CAP_PERFMON", "CAP_CHECKPOINT_RESTORE"}, name):
			known = append(known, name)
		case !slices.Contains(wanted, "CAP_SYS_ADMIN"):
			return nil, d.tooOld("capabilities.add_capabilities: "+name, "Docker 23")
		}
	}
	return known, nil
}

func (d *daemon) seccompOptions(profile backend.Profile) ([]string, error) {
	offered := d.securityOption("seccomp")
	switch {
	case profile.Type == runtimeapi.SecurityProfile_Unconfined:
		return []string{"seccomp=unconfined"}, nil
	case offered == "":
		return nil, errclass.Unsupported.Errorf("security_context.seccomp: this Docker or its kernel was built without seccomp; use one that has it")
	case profile.Type == runtimeapi.SecurityProfile_Localhost:
		return []string{"seccomp=" + profile.Localhost}, nil
	case strings.HasSuffix(offered, "profile=unconfined"):
		return []string{"seccomp=builtin"}, nil
	}
	return nil, nil
}

func appArmorOptions(profile backend.Profile) []string {
	switch profile.Type {
	case runtimeapi.SecurityProfile_Unconfined:
		return []string{"apparmor=unconfined"}
	case runtimeapi.SecurityProfile_Localhost:
		return []string{"apparmor=" + profile.Localhost}
	default:
		return nil
	}
}

// selinuxOptions spells out a label. Docker derives the mount label from it.
func (d *daemon) selinuxOptions(label string, asked *runtimeapi.SELinuxOption) ([]string, error) {
	if label == "" {
		return []string{"label=disable"}, nil
	}
	if d.securityOption("selinux") == "" {
		if proto.Size(asked) > 0 {
			return nil, errclass.Unsupported.Errorf("security_context.selinux_options: Docker has SELinux off; set selinux-enabled in daemon.json")
		}
		return []string{"label=disable"}, nil
	}
	fields := []string{"user", "role", "type", "level"}
	var options []string
	for i, value := range strings.SplitN(label, ":", len(fields)) {
		options = append(options, "label="+fields[i]+":"+value)
	}
	return options, nil
}
