package runtime

import (
	"context"
	"slices"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/criserver/criserver/internal/lifecycle"
	"github.com/criserver/criserver/network"
	"github.com/criserver/criserver/proto/statev1"
)

// connectPod runs CNI, and then sets the sysctls, which may name the interface that CNI made.
func (s *Service) connectPod(ctx context.Context, attempt *lifecycle.Attempt, p *pod) error {
	v := p.View()
	if v.paths().Net != "" {
		attempt.Stage("waiting for CNI ADD")
		if err := s.system.setSysctls(v.paths(), s.defaultSysctls(v)); err != nil {
			return err
		}
		if err := s.addToNetwork(ctx, p); err != nil {
			return err
		}
	}
	if err := s.writeHosts(p.View()); err != nil {
		return err
	}
	sysctls, err := v.askedSysctls()
	if err != nil {
		return err
	}
	return s.system.setSysctls(v.paths(), sysctls)
}

// addToNetwork runs CNI ADD. It saves the input first, so that DEL gets the same after a crash or a change of configuration.
func (s *Service) addToNetwork(ctx context.Context, p *pod) error {
	v := p.View()
	attachment, err := s.system.cni.Plan(v.GetId(), v.paths().Net, v.GetConfig(), s.node.saved.Load().GetPodCidrs(), v.cgroupPath())
	if err != nil {
		return err
	}
	if err := s.pods.Intend(p, func(r *statev1.Pod) { r.Attachment = attachmentRecord(attachment) }); err != nil {
		return err
	}
	ips, err := s.system.cni.Add(ctx, attachment)
	if err != nil {
		return err
	}
	s.pods.Amend(p, func(r *statev1.Pod) { r.Ips = slices.Clone(ips) })
	return nil
}

// deleteFromNetwork runs CNI DEL, and changes no record.
func (s *Service) deleteFromNetwork(ctx context.Context, v *podView) error {
	switch {
	case v.GetAttachment() == nil:
		return nil
	case v.GetRebuilt():
		return s.system.cni.DelCached(ctx, v.GetId())
	}
	return s.system.cni.Del(ctx, v.attachment())
}

func attachmentRecord(a *network.Attachment) *statev1.Attachment {
	saved := &statev1.Attachment{Config: a.Config, Interface: a.Interface, Capabilities: a.Capabilities}
	for _, argument := range a.Args {
		saved.Arguments = append(saved.Arguments, &statev1.Attachment_Argument{Name: argument[0], Value: argument[1]})
	}
	return saved
}

func (v *podView) attachment() *network.Attachment {
	saved := v.GetAttachment()
	a := &network.Attachment{
		Config: saved.GetConfig(), PodID: v.GetId(), NetNS: v.paths().Net, Interface: saved.GetInterface(), Capabilities: saved.GetCapabilities(),
	}
	for _, argument := range saved.GetArguments() {
		a.Args = append(a.Args, [2]string{argument.GetName(), argument.GetValue()})
	}
	return a
}

const collectEvery = 10 * time.Minute

// collectAddresses lets CNI 1.1 plugins free what no pod of ours holds, such as leases from before a power cut.
func (s *Service) collectAddresses(ctx context.Context) {
	for {
		delay := collectEvery
		if s.Ready() != nil || s.system.cni.Ready() != nil {
			delay = reconcileAgainAfter
		} else if err := s.system.cni.GC(ctx, s.attachedPods); err != nil && ctx.Err() == nil {
			logrus.WithError(err).Warn("CNI GC failed")
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(delay):
		}
	}
}

// attachedPods includes pods whose ADD is under way, since the intent is recorded first.
func (s *Service) attachedPods() []string {
	var ids []string
	for _, p := range s.pods.All() {
		if v := p.View(); v.GetAttachment() != nil {
			ids = append(ids, v.GetId())
		}
	}
	return ids
}
