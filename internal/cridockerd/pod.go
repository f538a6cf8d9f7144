package cridockerd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/containerd/errdefs"
	"github.com/docker/docker/api/types/container"
	"github.com/docker/docker/client"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/dockerinspect"
	"github.com/criserver/criserver/internal/state"
	"github.com/criserver/criserver/proto/statev1"
)

// Pod is what has yet to be adopted of one pod. Each record's key is its ID.
type Pod struct {
	ID string
	// Name is the pod's namespace and name.
	Name string
	// Record is nil if the pod is known, and only some of its containers are not. The core adds what
	// is its own: the boot, the cgroup driver, the runtime and the paths of the pins.
	Record *statev1.Pod
	// Files are those that a ready pod's containers see in /etc, by name.
	Files      map[string][]byte
	Containers []*statev1.Container
	// Refusal says why the pod cannot be adopted whole. Only ID, Name and Running are then set.
	Refusal error
	// Running names those of its containers that run.
	Running []string
}

// daemonError is a failure of Docker, which says nothing about the pod.
type daemonError struct{ error }

func (e daemonError) Unwrap() error { return e.error }

// inspectError blames the pod for an internal error. Docker gives one for ever if a power cut has damaged a
// container's layer, and that must not keep the other pods from being adopted.
func inspectError(object string, err error) error {
	if err = fmt.Errorf("inspect %s: %w", object, err); errdefs.IsInternal(err) {
		return err
	}
	return daemonError{err}
}

// A reader reads pods over one connection.
type reader struct {
	*Node
	api      *client.Client
	facts    *backend.Facts
	dataRoot string
	// remapped is set where Docker puts containers in a user namespace of its own.
	remapped bool
}

// Pods reads every pod that has a container which is not known. facts are those of the same Docker.
func (n *Node) Pods(ctx context.Context, facts *backend.Facts, known func(id string) bool) ([]Pod, error) {
	api, err := n.docker()
	if err != nil {
		return nil, err
	}
	defer api.Close()
	unknown, err := n.unknown(ctx, api, known)
	if err != nil || len(unknown) == 0 {
		return nil, err
	}
	info, err := api.Info(ctx)
	if err != nil {
		return nil, fmt.Errorf("describe Docker: %w", err)
	}
	r := reader{Node: n, api: api, facts: facts, dataRoot: info.DockerRootDir, remapped: slices.Contains(info.SecurityOptions, "name=userns")}
	var pods []Pod
	for _, id := range slices.Sorted(maps.Keys(unknown)) {
		pod, err := r.pod(ctx, id, unknown[id], known(id))
		if _, failed := errors.AsType[daemonError](err); failed {
			return nil, err
		}
		if err != nil {
			pod = Pod{Refusal: err}
		} else if pod.Record == nil && len(pod.Containers) == 0 {
			continue
		}
		pod.ID, pod.Name = id, unknown[id][0].pod
		pod.Running = running(unknown[id])
		pods = append(pods, pod)
	}
	return pods, nil
}

func (r reader) pod(ctx context.Context, id string, all []member, known bool) (pod Pod, err error) {
	if !state.IsKey(id) {
		return Pod{}, fmt.Errorf("container %s does not name its sandbox in the label %s", all[0].name, backend.LabelPodID)
	}
	var pause, first *container.InspectResponse
	sharesPID := false
	for _, m := range all {
		inspected, err := r.inspect(ctx, m)
		if errdefs.IsNotFound(err) {
			continue // It has been removed since the list.
		}
		if err != nil {
			return Pod{}, err
		}
		if m.pause {
			pause = inspected
			continue
		}
		record, err := r.container(ctx, id, inspected)
		if err != nil {
			return Pod{}, err
		}
		pod.Containers, first = append(pod.Containers, record), inspected // Docker lists the newest first.
		sharesPID = sharesPID || inspected.HostConfig.PidMode.Container() == id
	}
	switch {
	case known, pause == nil && first == nil:
	case pause == nil:
		pod.Record, err = r.podWithoutPause(id, first)
	default:
		if pod.Record, err = r.podRecord(pause, sharesPID); err == nil && pause.State.Running {
			pod.Files, err = podFiles(pause)
		}
	}
	return pod, err
}

func (r reader) inspect(ctx context.Context, m member) (*container.InspectResponse, error) {
	if m.owner != "" {
		return nil, fmt.Errorf("only some of it is cri-dockerd's: the criserver of %s made container %s", m.owner, m.name)
	}
	inspected, err := r.api.ContainerInspect(ctx, m.id)
	if err != nil {
		return nil, inspectError("container "+m.name, err)
	}
	return &inspected, dockerinspect.CheckComplete(&inspected, m.name)
}

func (r reader) podRecord(pause *container.InspectResponse, sharesPID bool) (*statev1.Pod, error) {
	name, err := parseName(pause.Name)
	if err != nil {
		return nil, err
	}
	name.pod.Attempt = name.attempt
	host := pause.HostConfig
	config := &runtimeapi.PodSandboxConfig{Metadata: name.pod, Linux: &runtimeapi.LinuxPodSandboxConfig{
		CgroupParent: host.CgroupParent, Sysctls: host.Sysctls,
		SecurityContext: &runtimeapi.LinuxSandboxSecurityContext{Privileged: host.Privileged, NamespaceOptions: namespaceOptions(host, sharesPID)},
	}}
	config.Labels, config.Annotations = splitLabels(pause.Config.Labels)
	record := &statev1.Pod{
		Key: pause.ID, Id: pause.ID, Adopted: true, Phase: statev1.Pod_STOPPED, CreatedAt: nanoseconds(pause.Created), Config: config,
		Handler: host.Runtime, CgroupParent: host.CgroupParent, Hostname: pause.Config.Hostname,
		HasPause: true, PauseId: pause.ID, ProcessLabel: pause.ProcessLabel, MountLabel: pause.MountLabel,
	}
	if pause.State.Running {
		if err := r.admit(host); err != nil {
			return nil, err
		}
		record.Phase, record.PausePid = statev1.Pod_READY, int64(pause.State.Pid)
	}
	if host.NetworkMode.IsHost() {
		return record, nil
	}
	config.Hostname = pause.Config.Hostname
	return record, r.readNetwork(record)
}

// admit refuses a running pod in which our containers would not be what cri-dockerd's were.
func (r reader) admit(pause *container.HostConfig) error {
	handler, known := r.facts.Handler(pause.Runtime)
	switch {
	case !pause.NetworkMode.IsNone() && !pause.NetworkMode.IsHost():
		return fmt.Errorf("it is on Docker's network %q, and not on a CNI network", pause.NetworkMode)
	case !known:
		return fmt.Errorf("its runtime %q is no longer in daemon.json", pause.Runtime)
	case handler.Sandboxed:
		return fmt.Errorf("its runtime %q is a sandbox, which a new container could not join", pause.Runtime)
	case r.remapped && !pause.UsernsMode.IsHost():
		return errors.New("it runs under Docker's userns-remap, which a new container would not")
	}
	return nil
}

func namespaceOptions(pause *container.HostConfig, sharesPID bool) *runtimeapi.NamespaceOption {
	const node = runtimeapi.NamespaceMode_NODE
	options := &runtimeapi.NamespaceOption{Pid: runtimeapi.NamespaceMode_CONTAINER}
	if pause.NetworkMode.IsHost() {
		options.Network = node
	}
	if pause.IpcMode.IsHost() {
		options.Ipc = node
	}
	if pause.PidMode.IsHost() {
		options.Pid = node
	} else if sharesPID {
		options.Pid = runtimeapi.NamespaceMode_POD
	}
	return options
}

// podWithoutPause gives a pod to containers whose pause container was removed. It is not ready, and
// lets kubelet see their exits and remove them.
func (r reader) podWithoutPause(id string, first *container.InspectResponse) (*statev1.Pod, error) {
	name, err := parseName(first.Name)
	if err != nil {
		return nil, err
	}
	labels := map[string]string{backend.LabelPodName: name.pod.GetName(), backend.LabelPodNamespace: name.pod.GetNamespace(), backend.LabelPodUID: name.pod.GetUid()}
	record := &statev1.Pod{
		Key: id, Id: id, Adopted: true, Phase: statev1.Pod_STOPPED, CreatedAt: nanoseconds(first.Created),
		Config: &runtimeapi.PodSandboxConfig{Metadata: name.pod, Labels: labels},
	}
	return record, r.readNetwork(record)
}

// podFiles reads the files that Docker mounts in every container of the pod. cri-dockerd has written the
// pod's DNS settings into one of them, and keeps them nowhere else (rewriteResolvFile in its core/sandbox_helpers.go).
func podFiles(pause *container.InspectResponse) (map[string][]byte, error) {
	files := map[string][]byte{}
	for name, path := range map[string]string{"resolv.conf": pause.ResolvConfPath, "hosts": pause.HostsPath, "hostname": pause.HostnamePath} {
		content, err := os.ReadFile(path)
		if err != nil {
			return nil, fmt.Errorf("its /etc/%s cannot be read: %w", name, err)
		}
		files[name] = content
	}
	return files, nil
}

// Summary names the pods that were refused, each with the reason.
func Summary(pods []Pod) string {
	var lines []string
	for _, pod := range pods {
		if pod.Refusal != nil {
			lines = append(lines, fmt.Sprintf("%s (%s): %v", pod.Name, cmp.Or(pod.ID[:min(len(pod.ID), 13)], "no ID"), pod.Refusal))
		}
	}
	return strings.Join(lines, "; ")
}
