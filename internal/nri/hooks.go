package nri

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/containerd/nri/pkg/adaptation"
	"github.com/containerd/nri/pkg/api"
	nrigenerate "github.com/containerd/nri/pkg/runtime-tools/generate"
	specs "github.com/opencontainers/runtime-spec/specs-go"
	"github.com/opencontainers/runtime-tools/generate"
	"google.golang.org/protobuf/proto"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/spec/ocispec"
	"github.com/criserver/criserver/proto/statev1"
)

// RunPod lets plugins refuse a new pod. It sets announced as they are told.
func (p *Plugins) RunPod(ctx context.Context, pod *statev1.Pod, announced *atomic.Bool) error {
	return p.call("RunPodSandbox", func(nri *adaptation.Adaptation) error {
		announced.Store(true)
		return nri.RunPodSandbox(ctx, &api.RunPodSandboxRequest{Pod: podOf(pod)})
	})
}

// UpdatingPod lets plugins refuse a pod's new totals.
func (p *Plugins) UpdatingPod(ctx context.Context, pod *statev1.Pod, overhead, resources *runtimeapi.LinuxContainerResources) error {
	return p.call("UpdatePodSandbox", func(nri *adaptation.Adaptation) error {
		_, err := nri.UpdatePodSandbox(ctx, &api.UpdatePodSandboxRequest{
			Pod: podOf(pod), OverheadLinuxResources: resourcesToNRI(overhead), LinuxResources: resourcesToNRI(resources),
		})
		return err
	})
}

// UpdatedPod follows UpdatingPod.
func (p *Plugins) UpdatedPod(ctx context.Context, pod *statev1.Pod) {
	p.tell(ctx, "PostUpdatePodSandbox", func(ctx context.Context, nri *adaptation.Adaptation) error {
		return nri.PostUpdatePodSandbox(ctx, &api.PostUpdatePodSandboxRequest{Pod: podOf(pod)})
	})
}

// StopPod comes after the pod's containers have stopped, and before its network goes.
func (p *Plugins) StopPod(ctx context.Context, pod *statev1.Pod) {
	p.tell(ctx, "StopPodSandbox", func(ctx context.Context, nri *adaptation.Adaptation) error {
		return nri.StopPodSandbox(ctx, &api.StopPodSandboxRequest{Pod: podOf(pod)})
	})
}

// RemovePod reports a removed pod.
func (p *Plugins) RemovePod(ctx context.Context, pod *statev1.Pod) {
	p.tell(ctx, "RemovePodSandbox", func(ctx context.Context, nri *adaptation.Adaptation) error {
		return nri.RemovePodSandbox(ctx, &api.RemovePodSandboxRequest{Pod: podOf(pod)})
	})
}

// Creating lets plugins refuse a container or edit its spec, and returns their updates to others.
// Before any plugin can join, it calls announce with the record as the plugins left it.
func (p *Plugins) Creating(ctx context.Context, pod *statev1.Pod, record *statev1.Container, spec *specs.Spec, announce func(*statev1.Container)) (others []Update, err error) {
	err = p.call("CreateContainer", func(nri *adaptation.Adaptation) error {
		record = proto.CloneOf(record)
		defer announce(record)
		if err := p.rememberSpec(record, spec); err != nil {
			return err
		}
		response, err := nri.CreateContainer(ctx, &api.CreateContainerRequest{Pod: podOf(pod), Container: p.describe(ctx, record)})
		if err != nil {
			return err
		}
		if len(response.GetEvict()) > 0 {
			return errors.New("it asks to evict containers, which only kubelet may do")
		}
		if err := p.adjust(spec, response.GetAdjust()); err != nil {
			return fmt.Errorf("its adjustment cannot be applied: %w", err)
		}
		record.Resources = resourcesOfSpec(spec, record.GetResources())
		if others, err = updatesOf(response.GetUpdate()); err != nil {
			return err
		}
		return p.rememberSpec(record, spec)
	})
	return others, err
}

func (p *Plugins) adjust(spec *specs.Spec, adjustment *api.ContainerAdjustment) error {
	editor := generate.NewFromSpec(spec)
	return nrigenerate.SpecGenerator(&editor,
		nrigenerate.WithBlockIOResolver(func(class string) (*specs.LinuxBlockIO, error) {
			return nil, fmt.Errorf("block I/O class %q: criserver has no classes", class)
		}),
		nrigenerate.WithRdtResolver(func(class string) (*specs.LinuxIntelRdt, error) { return &specs.LinuxIntelRdt{ClosID: class}, nil }),
		nrigenerate.WithCDIDeviceInjector(func(spec *specs.Spec, devices []string) error {
			return ocispec.InjectCDIDevices(spec, devices, p.cdiSpecDirs)
		}),
	).Adjust(adjustment)
}

// Created follows Creating.
func (p *Plugins) Created(ctx context.Context, pod *statev1.Pod, record *statev1.Container) {
	p.tell(ctx, "PostCreateContainer", func(ctx context.Context, nri *adaptation.Adaptation) error {
		return nri.PostCreateContainer(ctx, &api.PostCreateContainerRequest{Pod: podOf(pod), Container: p.describe(ctx, record)})
	})
}

// Starting lets plugins refuse a start.
func (p *Plugins) Starting(ctx context.Context, pod *statev1.Pod, record *statev1.Container) error {
	return p.call("StartContainer", func(nri *adaptation.Adaptation) error {
		return nri.StartContainer(ctx, &api.StartContainerRequest{Pod: podOf(pod), Container: p.describe(ctx, record)})
	})
}

// Started follows Starting.
func (p *Plugins) Started(ctx context.Context, pod *statev1.Pod, record *statev1.Container) {
	p.tell(ctx, "PostStartContainer", func(ctx context.Context, nri *adaptation.Adaptation) error {
		return nri.PostStartContainer(ctx, &api.PostStartContainerRequest{Pod: podOf(pod), Container: p.describe(ctx, record)})
	})
}

// Updating lets plugins refuse or change an update. It returns the update to make, and their updates to others.
func (p *Plugins) Updating(ctx context.Context, pod *statev1.Pod, record *statev1.Container, asked *runtimeapi.LinuxContainerResources) (own *runtimeapi.LinuxContainerResources, others []Update, err error) {
	own = asked
	err = p.call("UpdateContainer", func(nri *adaptation.Adaptation) error {
		response, err := nri.UpdateContainer(ctx, &api.UpdateContainerRequest{Pod: podOf(pod), Container: p.describe(ctx, record), LinuxResources: resourcesToNRI(asked)})
		if err != nil {
			return err
		}
		others, err = updatesOf(response.GetUpdate())
		if at := slices.IndexFunc(others, func(u Update) bool { return u.ContainerID == record.GetId() }); at >= 0 {
			own = others[at].Resources
			own.OomScoreAdj = asked.GetOomScoreAdj()
			others = slices.Delete(others, at, at+1)
		}
		return err
	})
	return own, others, err
}

// Updated follows Updating.
func (p *Plugins) Updated(ctx context.Context, pod *statev1.Pod, record *statev1.Container) {
	p.tell(ctx, "PostUpdateContainer", func(ctx context.Context, nri *adaptation.Adaptation) error {
		return nri.PostUpdateContainer(ctx, &api.PostUpdateContainerRequest{Pod: podOf(pod), Container: p.describe(ctx, record)})
	})
}

// Stopped reports an exit, and returns the plugins' updates to other containers.
func (p *Plugins) Stopped(ctx context.Context, pod *statev1.Pod, record *statev1.Container) (others []Update) {
	p.tell(ctx, "StopContainer", func(ctx context.Context, nri *adaptation.Adaptation) error {
		response, err := nri.StopContainer(ctx, &api.StopContainerRequest{Pod: podOf(pod), Container: p.describe(ctx, record)})
		if err == nil {
			others, err = updatesOf(response.GetUpdate())
		}
		return err
	})
	return others
}

// Removed reports a removal. Plugins free resources on a stop, so a container that never ran gets one first.
func (p *Plugins) Removed(ctx context.Context, pod *statev1.Pod, record *statev1.Container) (others []Update) {
	if record.GetPhase() != statev1.Container_EXITED {
		others = p.Stopped(ctx, pod, record)
	}
	p.tell(ctx, "RemoveContainer", func(ctx context.Context, nri *adaptation.Adaptation) error {
		defer p.processes.Delete(record.GetKey())
		return nri.RemoveContainer(ctx, &api.RemoveContainerRequest{Pod: podOf(pod), Container: p.describe(ctx, record)})
	})
	return others
}
