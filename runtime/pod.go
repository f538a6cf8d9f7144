package runtime

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/sirupsen/logrus"
	"golang.org/x/sync/errgroup"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/lifecycle"
	"github.com/criserver/criserver/internal/spec/confine"
	"github.com/criserver/criserver/proto/statev1"
)

type pod struct {
	*lifecycle.Object[*statev1.Pod, *podView]
	// pauseLock is held to start or remove the pause container of a visible pod. It is taken after the pod's lock.
	pauseLock lifecycle.Lock
	latePause latePause
	// pauseSandboxed is the daemon's word on the pause container, for a record that does not hold the runtime.
	pauseSandboxed atomic.Bool
	// shimSilent is set while the pod's shim has left a request for figures unanswered.
	shimSilent atomic.Bool
	// endingExecs marks a pod whose abandoned commands are being ended.
	endingExecs atomic.Bool
	// knownToPlugins marks a hidden pod that NRI plugins have been told of.
	knownToPlugins atomic.Bool
	// fault says what the pod has lost, once a check has found that out.
	fault    atomic.Pointer[string]
	underWay interruptibles

	mu      sync.RWMutex
	members []*container
}

// podView is an immutable snapshot.
type podView struct {
	*statev1.Pod
	listed *runtimeapi.PodSandbox
	status *runtimeapi.PodSandboxStatus
}

func newPod(record *statev1.Pod) *pod {
	return &pod{Object: lifecycle.NewObject(viewPod(record)), pauseLock: lifecycle.NewLock()}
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

func (v *podView) Record() *statev1.Pod { return v.Pod }
func (v *podView) Name() string         { return podName(v.GetConfig().GetMetadata()) }
func (v *podView) Visible() bool        { return v.GetPhase() != statev1.Pod_CREATING && v.GetId() != "" }
func (v *podView) BeingRemoved() bool   { return v.GetPhase() == statev1.Pod_REMOVING }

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

func (v *podView) forBackend(handler backend.Handler) *backend.Pod {
	return &backend.Pod{
		Key: v.GetKey(), ID: v.GetId(), Config: v.GetConfig(), Handler: handler, RuntimeAssumed: v.GetRuntime() == nil, Hostname: v.GetHostname(),
		CgroupDriver: v.GetCgroupDriver(), CgroupParent: v.GetCgroupParent(), Namespaces: v.paths(), PauseID: v.GetPauseId(),
	}
}

func podName(metadata *runtimeapi.PodSandboxMetadata) string {
	return fmt.Sprintf("pod %q in namespace %q (uid %q, attempt %d)", metadata.GetName(), metadata.GetNamespace(), metadata.GetUid(), metadata.GetAttempt())
}

func (p *pod) Log() *logrus.Entry {
	v := p.View()
	metadata := v.GetConfig().GetMetadata()
	return logrus.WithFields(logrus.Fields{"pod": metadata.GetName(), "namespace": metadata.GetNamespace(), "pod_id": v.GetId()})
}

func (p *pod) ready() error {
	if v := p.View(); p.Gone() || v.GetPhase() != statev1.Pod_READY {
		return errclass.WrongState.Errorf("pod sandbox %s is not ready, and a sandbox is never reused: run a new one", v.GetId())
	}
	return nil
}

// lockPause takes the two locks that a change to the record of a ready pod's pause container needs.
func (p *pod) lockPause(ctx context.Context) (unlockPod, unlockPause func(), err error) {
	if unlockPod, err = p.Shared(ctx); err != nil {
		return nil, nil, err
	}
	if unlockPause, err = p.pauseLock.Exclusive(ctx); err != nil {
		unlockPod()
		return nil, nil, err
	}
	return unlockPod, unlockPause, nil
}

// containers includes the hidden ones. The slice is never changed, only replaced.
func (p *pod) containers() []*container {
	p.mu.RLock()
	defer p.mu.RUnlock()
	return p.members
}

func (p *pod) add(c *container) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.members = append(slices.Clip(p.members), c)
}

func (p *pod) drop(c *container) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.members = slices.DeleteFunc(slices.Clone(p.members), func(other *container) bool { return other == c })
}

// eachContainer runs work on all of the pod's containers at once.
func (p *pod) eachContainer(work func(*container) error) error {
	var group errgroup.Group
	for _, c := range p.containers() {
		group.Go(func() error { return work(c) })
	}
	return group.Wait()
}
