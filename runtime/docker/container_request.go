package docker

import (
	"cmp"
	"maps"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/docker/docker/api/types/container"
	"github.com/docker/docker/api/types/network"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/cridockerd"
	"github.com/criserver/criserver/internal/host/cgroup"
)

// The conventions of dockershim and cri-dockerd. Monitoring agents tell pause containers apart by them.
// If a node goes back to cri-dockerd, they let kubelet see and remove our containers. Without them it
// would start each pod a second time.
const (
	labelType     = cridockerd.LabelType
	labelLogPath  = cridockerd.LabelLogPath
	typePause     = cridockerd.TypePause
	typeContainer = cridockerd.TypeContainer
	pauseName     = "POD"
)

const (
	annotationShimGroup = "io.containerd.runc.v2.group"
	annotationType      = "io.kubernetes.cri.container-type"
	annotationSandboxID = "io.kubernetes.cri.sandbox-id"

	// spoolFiles is above one, because rotating a single file discards what is unread.
	spoolFiles = 4
)

// processRequest translates what pause and workload containers have in common. It sets every field
// that the image or the daemon's defaults would otherwise fill.
func (b *Backend) processRequest(d *daemon, p *backend.Process, kind string) (*container.CreateRequest, error) {
	if len(p.Annotations) > 0 && !d.has(apiAnnotations) {
		return nil, d.tooOld("annotations that the runtime handler passes on", "Docker 24")
	}
	// Docker adds the image's variables by itself (merge in moby's daemon/commit.go). runc refuses one
	// without a name, and its error would quote the value, which may be a secret.
	if slices.ContainsFunc(p.Image.Config.Env, func(variable string) bool { return strings.HasPrefix(variable, "=") }) {
		return nil, unsupported("the image's ENV", "Docker cannot leave out its variable that has no name")
	}
	resources := engineResources(p.Resources)
	resources.CgroupParent, resources.Ulimits = d.cgroupParent(p.Pod), ulimits(p.Rlimits)

	labels := map[string]string{}
	maps.Copy(labels, p.Labels)
	labels[labelType] = kind
	request := &container.CreateRequest{
		Config: &container.Config{
			Image: p.Image.ID,
			// With an entrypoint, Docker adds neither the image's own nor its CMD.
			Entrypoint:  p.Args,
			Env:         slices.Clone(p.Env),
			WorkingDir:  path.Join("/", p.WorkingDir),
			Labels:      labels,
			Healthcheck: &container.HealthConfig{Test: []string{"NONE"}},
		},
		HostConfig: &container.HostConfig{
			Resources:     resources,
			OomScoreAdj:   int(p.Resources.GetOomScoreAdj()),
			Runtime:       p.Pod.Handler.Runtime.Type,
			Init:          new(false),
			RestartPolicy: container.RestartPolicy{Name: container.RestartPolicyDisabled},
			UsernsMode:    "host",
			CgroupnsMode:  container.CgroupnsModeHost,
		},
	}
	if cgroup.Unified() {
		request.HostConfig.CgroupnsMode = container.CgroupnsModePrivate
	}
	if namespaceOptions(p.Pod).GetNetwork() == runtimeapi.NamespaceMode_NODE && p.Pod.Config.GetHostname() == "" {
		request.HostConfig.UTSMode = "host"
	}
	if d.has(apiAnnotations) {
		request.HostConfig.Annotations = annotations(p, kind)
	}
	return request, nil
}

// annotations adds ours to those that the handler passes on.
func annotations(p *backend.Process, kind string) map[string]string {
	all := map[string]string{}
	maps.Copy(all, p.Annotations)
	switch {
	case !p.Pod.Handler.Sandboxed:
		all[annotationShimGroup] = p.Pod.Key
	case backend.IsRunsc(p.Pod.Handler.Runtime.Binary):
		// Each container gets a sandbox of its own, because its start would hang if it joined one.
		delete(all, annotationType)
		delete(all, annotationSandboxID)
	case kind == typePause:
		all[annotationType] = "sandbox"
		delete(all, annotationSandboxID) // It would name another pod's shim.
	default:
		all[annotationType], all[annotationSandboxID] = "container", p.Pod.PauseID
	}
	return all
}

func (b *Backend) pauseRequest(d *daemon, pause *backend.Pause) (*container.CreateRequest, error) {
	request, err := b.processRequest(d, &pause.Process, typePause)
	if err != nil {
		return nil, err
	}
	config, host := request.Config, request.HostConfig
	config.Labels[backend.LabelContainerName] = pauseName
	labelAnnotations(config.Labels, pause.Pod.Config.GetAnnotations())
	setUser(request, pause.User)
	host.LogConfig = container.LogConfig{Type: "none"}
	err = d.confine(host, &pause.Security, &runtimeapi.LinuxContainerSecurityContext{
		ReadonlyRootfs: true,
		NoNewPrivs:     true,
		SelinuxOptions: pause.Pod.Config.GetLinux().GetSecurityContext().GetSelinuxOptions(),
	})
	if err != nil {
		return nil, err
	}

	sysctls := pause.Pod.Config.GetLinux().GetSysctls()
	if pause.Pod.Handler.Sandboxed {
		host.Sysctls = pause.Sysctls
	}
	namespaces := namespaceOptions(pause.Pod)
	if namespaces.GetNetwork() == runtimeapi.NamespaceMode_NODE {
		host.NetworkMode = network.NetworkHost
	} else {
		// The container still gets a network namespace, and Docker does no work on it.
		host.NetworkMode, config.NetworkDisabled = network.NetworkNone, true
	}
	if !host.UTSMode.IsHost() {
		// Containers cannot share a UTS namespace, but each copies these from the pause container.
		config.Hostname = pause.Pod.Hostname
		config.Domainname = cmp.Or(sysctls["kernel.domainname"], sysctls["kernel/domainname"])
	}
	host.IpcMode = container.IPCModeShareable
	if namespaces.GetIpc() == runtimeapi.NamespaceMode_NODE {
		host.IpcMode = container.IPCModeHost
	}
	if namespaces.GetPid() == runtimeapi.NamespaceMode_NODE {
		host.PidMode = "host"
	}
	return request, nil
}

// containerRequest translates all but mounts and devices, which touch the host.
func (b *Backend) containerRequest(d *daemon, c *backend.Container) (*container.CreateRequest, error) {
	request, err := b.processRequest(d, &c.Process, typeContainer)
	if err != nil {
		return nil, err
	}
	config, host := request.Config, request.HostConfig
	labelAnnotations(config.Labels, c.Config.GetAnnotations())
	config.Tty, config.OpenStdin, config.StdinOnce = c.Config.GetTty(), c.Config.GetStdin(), c.Config.GetStdinOnce()
	if c.StopSignal != 0 {
		config.StopSignal = strconv.Itoa(int(c.StopSignal))
	}
	if dir, file := c.Pod.Config.GetLogDirectory(), c.Config.GetLogPath(); dir != "" && file != "" {
		config.Labels[labelLogPath] = filepath.Join(dir, file)
	}
	setUser(request, c.User)
	b.omitDefaultUser(request, c)
	security := c.Config.GetLinux().GetSecurityContext()
	if err := d.confine(host, &c.Security, security); err != nil {
		return nil, err
	}
	if !security.GetPrivileged() {
		// An empty list is how kubelet asks for an unmasked /proc. For a nil one, Docker would use its own.
		host.MaskedPaths = append([]string{}, security.GetMaskedPaths()...)
		host.ReadonlyPaths = append([]string{}, security.GetReadonlyPaths()...)
		if c.Pod.Handler.Settings.CgroupWritable {
			if !d.has(apiWritableCgroups) {
				return nil, d.tooOld("the runtime handler's cgroup-writable", "Docker 28")
			}
			host.SecurityOpt = append(host.SecurityOpt, "writable-cgroups=true")
		}
	}
	host.LogConfig = container.LogConfig{Type: "json-file", Config: map[string]string{
		"max-size": strconv.FormatInt(max(b.options.SpoolBytes/spoolFiles, 1), 10),
		"max-file": strconv.Itoa(spoolFiles),
		"compress": "false",
		"mode":     string(container.LogModeBlocking),
		// Each of these would be copied into every record.
		"tag": "", "labels": "", "labels-regex": "", "env": "", "env-regex": "",
	}}

	pause := "container:" + c.Pod.PauseID
	host.NetworkMode, host.IpcMode = container.NetworkMode(pause), container.IpcMode(pause)
	if namespaceOptions(c.Pod).GetIpc() == runtimeapi.NamespaceMode_NODE {
		host.IpcMode = container.IPCModeHost
	}
	switch c.PIDMode {
	case runtimeapi.NamespaceMode_NODE:
		host.PidMode = "host"
	case runtimeapi.NamespaceMode_POD, runtimeapi.NamespaceMode_TARGET:
		host.PidMode = container.PidMode("container:" + c.JoinID)
	case runtimeapi.NamespaceMode_CONTAINER:
	}
	return request, nil
}

// cgroupParent is always explicit, so that we know a container's cgroup before it starts.
func (d *daemon) cgroupParent(pod *backend.Pod) string {
	if d.info.CgroupDriver == backend.Systemd {
		return cmp.Or(pod.CgroupParent, "system.slice")
	}
	return path.Join("/", cmp.Or(pod.CgroupParent, "docker"))
}

func namespaceOptions(pod *backend.Pod) *runtimeapi.NamespaceOption {
	return pod.Config.GetLinux().GetSecurityContext().GetNamespaceOptions()
}
