package runtime

import (
	"fmt"
	"sync/atomic"

	"github.com/sirupsen/logrus"
	"google.golang.org/protobuf/proto"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/spec/confine"
	"github.com/criserver/criserver/proto/statev1"
)

type pod struct {
	key  string
	lock lock
	// pauseLock lets one of a pod's containers start its pause container. It nests inside lock.
	pauseLock lock
	view      atomic.Pointer[podView]
	// settling marks a pod that the supervisor has locked, or waits to lock.
	settling atomic.Bool
	// endingExecs marks a pod whose abandoned commands are being ended.
	endingExecs atomic.Bool
	changes     changes
	upkeep

	// containers is guarded by the registry.
	containers map[*container]struct{}
}

// podView is an immutable snapshot.
type podView struct {
	*statev1.Pod
	listed *runtimeapi.PodSandbox
	status *runtimeapi.PodSandboxStatus
}

// upkeep is what the supervisor needs to know of a pod or a container.
type upkeep struct {
	// abandoned marks an object in CREATING that no call is working on.
	abandoned atomic.Bool
	// unsaved marks a record that is newer in memory than on disk.
	unsaved atomic.Bool
	// announced marks an object in CREATING that NRI plugins know of.
	announced atomic.Bool
	// gone marks a removed object.
	gone atomic.Bool
}

func newPod(record *statev1.Pod) *pod {
	p := &pod{key: record.GetKey(), lock: newLock(), pauseLock: newLock(), containers: map[*container]struct{}{}}
	p.view.Store(viewPod(record))
	return p
}

func viewPod(record *statev1.Pod) *podView {
	config, state := record.GetConfig(), runtimeapi.PodSandboxState_SANDBOX_NOTREADY
	if record.GetPhase() == statev1.Pod_READY {
		state = runtimeapi.PodSandboxState_SANDBOX_READY
	}
	network := &runtimeapi.PodSandboxNetworkStatus{}
	for i, ip := range record.GetIps() {
		if i == 0 {
			network.Ip = ip
		} else {
			network.AdditionalIps = append(network.AdditionalIps, &runtimeapi.PodIP{Ip: ip})
		}
	}
	v := &podView{Pod: record}
	v.listed = &runtimeapi.PodSandbox{
		Id: record.GetId(), Metadata: config.GetMetadata(), State: state, CreatedAt: record.GetCreatedAt(),
		Labels: config.GetLabels(), Annotations: config.GetAnnotations(), RuntimeHandler: record.GetHandler(),
	}
	v.status = &runtimeapi.PodSandboxStatus{
		Id: record.GetId(), Metadata: config.GetMetadata(), State: state, CreatedAt: record.GetCreatedAt(),
		Labels: config.GetLabels(), Annotations: config.GetAnnotations(), RuntimeHandler: record.GetHandler(),
		Network: network,
		Linux:   &runtimeapi.LinuxPodSandboxStatus{Namespaces: &runtimeapi.Namespace{Options: v.security().GetNamespaceOptions()}},
	}
	return v
}

func (v *podView) visible() bool { return v.GetPhase() != statev1.Pod_CREATING && v.GetId() != "" }

func (v *podView) security() *runtimeapi.LinuxSandboxSecurityContext {
	return v.GetConfig().GetLinux().GetSecurityContext()
}

func (v *podView) paths() backend.Namespaces {
	paths := v.GetNamespaces()
	return backend.Namespaces{Net: paths.GetNet(), IPC: paths.GetIpc(), UTS: paths.GetUts(), User: paths.GetUser()}
}

func (v *podView) selinux() confine.Labels {
	return confine.Labels{Process: v.GetProcessLabel(), Mount: v.GetMountLabel()}
}

func (v *podView) forBackend() *backend.Pod {
	return &backend.Pod{
		Key: v.GetKey(), ID: v.GetId(), Config: v.GetConfig(), Handler: v.GetHandler(), Hostname: v.GetHostname(),
		CgroupDriver: v.GetCgroupDriver(), CgroupParent: v.GetCgroupParent(), Namespaces: v.paths(), PauseID: v.GetPauseId(),
	}
}

func podName(metadata *runtimeapi.PodSandboxMetadata) string {
	return fmt.Sprintf("pod %q in namespace %q (uid %q, attempt %d)", metadata.GetName(), metadata.GetNamespace(), metadata.GetUid(), metadata.GetAttempt())
}

func (p *pod) log() *logrus.Entry {
	v := p.view.Load()
	metadata := v.GetConfig().GetMetadata()
	return logrus.WithFields(logrus.Fields{"pod": metadata.GetName(), "namespace": metadata.GetNamespace(), "pod_id": v.GetId()})
}

// intendPod saves a change that is about to be made, and only then shows it.
func (s *Service) intendPod(p *pod, change func(*statev1.Pod)) error {
	record := proto.CloneOf(p.view.Load().Pod)
	change(record)
	if err := s.store.Pods.Save(record); err != nil {
		return err
	}
	p.unsaved.Store(false)
	s.registry.showPod(p, viewPod(record))
	return nil
}

// notePod records a change that holds whether or not it can be saved, so that a full disk neither
// hides the truth nor blocks the removal that would free it. The supervisor saves it later.
func (s *Service) notePod(p *pod, change func(*statev1.Pod)) {
	record := proto.CloneOf(p.view.Load().Pod)
	change(record)
	err := s.store.Pods.Save(record)
	if !p.unsaved.Swap(err != nil) && err != nil {
		p.log().WithError(err).Error("Keeping the pod's record in memory until it can be saved")
	}
	s.registry.showPod(p, viewPod(record))
}
