package runtime

import (
	"context"
	"fmt"

	"github.com/sirupsen/logrus"

	"github.com/criserver/criserver/internal/backend"
)

const reasonOtherPods = "OtherCRIServerHasPods"

// lookForOtherPods looks on both daemons, because kubelet would start a pod again whichever one runs it.
func (s *Service) lookForOtherPods(ctx context.Context) error {
	if s.options.AllowOtherCRI {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, supervisorLimit)
	defer cancel()
	others, err := s.backend.Strangers(ctx)
	if err == nil && s.options.OtherDaemon != nil {
		var beside []string
		beside, err = s.options.OtherDaemon(ctx)
		others = append(others, beside...)
	}
	if err != nil {
		return fmt.Errorf("look for another CRI server's pods: %w", err)
	}
	if before := s.otherPods.Swap(&others); len(others) > 0 && (before == nil || len(*before) == 0) {
		logrus.WithField("containers", others).Error("Not ready while another CRI server's pods are running")
	}
	return nil
}

func (s *Service) otherPodsError() error {
	others := s.otherPods.Load()
	if others == nil || len(*others) == 0 {
		return nil
	}
	names := backend.NameStrangers(*others)
	if refused := s.adoption.refused.Load(); refused != nil && *refused != "" {
		names += ". Not adopted: " + *refused
	}
	return fmt.Errorf("another CRI server's pod containers are running on this node, and kubelet would start them a second time: %s "+
		"(move the node with `criserver migrate`, stop them through that server, or start with --allow-other-cri-pods)", names)
}
