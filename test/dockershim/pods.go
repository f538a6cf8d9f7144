package dockershim

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/containernetworking/cni/libcni"
	types100 "github.com/containernetworking/cni/pkg/types/100"
	"github.com/docker/docker/api/types/container"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

const (
	onNode   = runtimeapi.NamespaceMode_NODE
	loopback = `{"cniVersion": "0.2.0", "name": "cni-loopback", "plugins": [{"type": "loopback"}]}`
)

type portMapping struct {
	HostPort      int32  `json:"hostPort"`
	ContainerPort int32  `json:"containerPort"`
	Protocol      string `json:"protocol"`
	HostIP        string `json:"hostIP"`
}

func (s *standIn) RunPodSandbox(ctx context.Context, request *runtimeapi.RunPodSandboxRequest) (*runtimeapi.RunPodSandboxResponse, error) {
	ctx, pod := context.WithoutCancel(ctx), request.GetConfig()
	s.starting.Store(pod.GetMetadata().GetUid(), true)
	defer s.starting.Delete(pod.GetMetadata().GetUid())
	options := pod.GetLinux().GetSecurityContext().GetNamespaceOptions()
	host := &container.HostConfig{
		NetworkMode: "none", IpcMode: "shareable", Runtime: request.GetRuntimeHandler(), Resources: container.Resources{CgroupParent: cgroupParent(pod)},
	}
	if options.GetNetwork() == onNode {
		host.NetworkMode = "host"
	}
	if options.GetIpc() == onNode {
		host.IpcMode = "host"
	}
	created, err := s.docker.ContainerCreate(ctx, &container.Config{
		Image: testbed.PauseImage, Hostname: pod.GetHostname(),
		Labels: dockerLabels(pod.GetLabels(), pod.GetAnnotations(), map[string]string{labelType: typeSandbox, labelName: "POD"}),
	}, host, nil, nil, dockerName("POD", pod.GetMetadata(), pod.GetMetadata().GetAttempt()))
	if err != nil {
		return nil, err
	}
	if err := s.docker.ContainerStart(ctx, created.ID, container.StartOptions{}); err != nil {
		return nil, err
	}
	pause, err := s.inspect(ctx, created.ID)
	if err != nil {
		return nil, err
	}
	checkpoint := fmt.Appendf(nil, `{"version":"v1","name":%q,"namespace":%q,"data":{}}`, pause.pod.GetName(), pause.pod.GetNamespace())
	err = errors.Join(os.WriteFile(filepath.Join(CheckpointDir, created.ID), checkpoint, 0o600), os.WriteFile(pause.ResolvConfPath, resolvConf(pod.GetDnsConfig()), 0o644))
	if err == nil && options.GetNetwork() != onNode {
		err = s.eachNetwork(pause, pod.GetPortMappings(), func(list *libcni.NetworkConfigList, call *libcni.RuntimeConf) error {
			_, err := s.cni.AddNetworkList(ctx, list, call)
			return err
		})
	}
	return &runtimeapi.RunPodSandboxResponse{PodSandboxId: created.ID}, err
}

func resolvConf(dns *runtimeapi.DNSConfig) (text []byte) {
	for _, server := range dns.GetServers() {
		text = fmt.Appendln(text, "nameserver", server)
	}
	if len(dns.GetSearches()) > 0 {
		text = fmt.Appendln(text, "search", strings.Join(dns.GetSearches(), " "))
	}
	return text
}

// eachNetwork calls do for the loopback network, and then for the node's.
func (*standIn) eachNetwork(pause object, ports []*runtimeapi.PortMapping, do func(*libcni.NetworkConfigList, *libcni.RuntimeConf) error) error {
	mappings := []portMapping{}
	for _, port := range ports {
		if port.GetHostPort() > 0 {
			mappings = append(mappings, portMapping{port.GetHostPort(), port.GetContainerPort(), strings.ToLower(port.GetProtocol().String()), port.GetHostIp()})
		}
	}
	call := &libcni.RuntimeConf{
		ContainerID: pause.ID, IfName: "eth0",
		Args:           [][2]string{{"IgnoreUnknown", "1"}, {"K8S_POD_NAMESPACE", pause.pod.GetNamespace()}, {"K8S_POD_NAME", pause.pod.GetName()}, {"K8S_POD_INFRA_CONTAINER_ID", pause.ID}},
		CapabilityArgs: map[string]any{"portMappings": mappings, "ipRanges": [][]map[string]string{{{"subnet": ""}}}},
	}
	if pause.State.Running {
		call.NetNS = fmt.Sprintf("/proc/%d/ns/net", pause.State.Pid)
	}
	own, err := nodeNetwork()
	if err != nil {
		return err
	}
	lo, err := libcni.NetworkConfFromBytes([]byte(loopback))
	if err != nil {
		return err
	}
	return errors.Join(do(lo, call), do(own, call))
}

func nodeNetwork() (*libcni.NetworkConfigList, error) {
	return libcni.LoadNetworkConf(testbed.CNIConfDir, "testbed")
}

// StopPodSandbox is only for pods without host ports.
func (s *standIn) StopPodSandbox(ctx context.Context, request *runtimeapi.StopPodSandboxRequest) (*runtimeapi.StopPodSandboxResponse, error) {
	ctx = context.WithoutCancel(ctx)
	pause, err := s.inspect(ctx, request.GetPodSandboxId())
	if err == nil && !pause.HostConfig.NetworkMode.IsHost() {
		err = s.eachNetwork(pause, nil, func(list *libcni.NetworkConfigList, call *libcni.RuntimeConf) error {
			return s.cni.DelNetworkList(ctx, list, call)
		})
	}
	return &runtimeapi.StopPodSandboxResponse{}, errors.Join(err, s.docker.ContainerStop(ctx, request.GetPodSandboxId(), container.StopOptions{}))
}

// RemovePodSandbox is only for pods without containers.
func (s *standIn) RemovePodSandbox(ctx context.Context, request *runtimeapi.RemovePodSandboxRequest) (*runtimeapi.RemovePodSandboxResponse, error) {
	id := request.GetPodSandboxId()
	return &runtimeapi.RemovePodSandboxResponse{}, errors.Join(s.docker.ContainerRemove(ctx, id, container.RemoveOptions{Force: true}), os.Remove(filepath.Join(CheckpointDir, id)))
}

func (s *standIn) PodSandboxStatus(ctx context.Context, request *runtimeapi.PodSandboxStatusRequest) (*runtimeapi.PodSandboxStatusResponse, error) {
	pause, err := s.inspect(ctx, request.GetPodSandboxId())
	if err != nil {
		return nil, err
	}
	options := &runtimeapi.NamespaceOption{Pid: runtimeapi.NamespaceMode_CONTAINER}
	if pause.HostConfig.NetworkMode.IsHost() {
		options.Network = onNode
	}
	if pause.HostConfig.IpcMode.IsHost() {
		options.Ipc = onNode
	}
	return &runtimeapi.PodSandboxStatusResponse{Status: &runtimeapi.PodSandboxStatus{
		Id: pause.ID, Metadata: pause.pod, State: pause.podState(), CreatedAt: nanoseconds(pause.Created), Labels: pause.labels, Annotations: pause.annotations,
		Network: &runtimeapi.PodSandboxNetworkStatus{Ip: s.address(pause)}, RuntimeHandler: pause.HostConfig.Runtime,
		Linux: &runtimeapi.LinuxPodSandboxStatus{Namespaces: &runtimeapi.Namespace{Options: options}},
	}}, nil
}

// address is empty for a pod that is not attached.
func (s *standIn) address(pause object) string {
	list, err := nodeNetwork()
	if err != nil {
		return ""
	}
	cached, err := s.cni.GetNetworkListCachedResult(list, &libcni.RuntimeConf{ContainerID: pause.ID, IfName: "eth0"})
	if err != nil || cached == nil {
		return ""
	}
	result, err := types100.GetResult(cached)
	if err != nil {
		return ""
	}
	return result.IPs[0].Address.IP.String()
}

func (o object) podState() runtimeapi.PodSandboxState {
	if o.State.Running {
		return runtimeapi.PodSandboxState_SANDBOX_READY
	}
	return runtimeapi.PodSandboxState_SANDBOX_NOTREADY
}

func (s *standIn) ListPodSandbox(ctx context.Context, request *runtimeapi.ListPodSandboxRequest) (*runtimeapi.ListPodSandboxResponse, error) {
	filter, response := request.GetFilter(), &runtimeapi.ListPodSandboxResponse{}
	pauses, err := s.list(ctx, typeSandbox, filter.GetLabelSelector())
	for _, pause := range pauses {
		_, starting := s.starting.Load(pause.pod.GetUid())
		if !starting && (filter.GetState() == nil || filter.GetState().GetState() == pause.podState()) {
			response.Items = append(response.Items, &runtimeapi.PodSandbox{
				Id: pause.ID, Metadata: pause.pod, State: pause.podState(), CreatedAt: nanoseconds(pause.Created), Labels: pause.labels, Annotations: pause.annotations,
			})
		}
	}
	return response, err
}
