package migrate

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/criserver/criserver/cmd/criserver/internal/check"
)

// The names of findings that depend on how far the move has come.
const (
	otherPodsCheck = "other-cri"
	adoptionCheck  = "adoption"
	networkCheck   = "cni"
)

// checkEarly finds most faults while undoing them costs no restart.
func (v *move) checkEarly(ctx context.Context) error {
	return v.check(ctx, func(finding check.Finding) bool {
		return finding.Level == check.Error && finding.Check != otherPodsCheck && finding.Check != adoptionCheck &&
			(finding.Check != networkCheck || !v.NoNetwork)
	})
}

// checkAgain lets a missing network pass: an add-on may delete its configuration when it stops, and write it again
// only once kubelet has started it.
func (v *move) checkAgain(ctx context.Context) error {
	return v.check(ctx, func(finding check.Finding) bool {
		if finding.Level == check.Error && finding.Check != networkCheck {
			return true
		}
		if finding.Level == check.Error || finding.Level == check.Warning {
			v.detail("warning: %s", describe(finding))
		}
		return false
	})
}

func (v *move) check(ctx context.Context, fatal func(check.Finding) bool) error {
	settings, err := v.settings()
	if err != nil {
		return err
	}
	report, err := v.Criserver.Check(ctx, settings, v.Kubelet.Directory)
	if err != nil {
		return err
	}
	var faults []string
	for _, finding := range report.Findings {
		// The old server ran with a handler that is not installed, as long as no pod named it.
		if handler, only := report.OnlyForHandler[finding]; only && !slices.Contains(v.Handlers, handler) {
			finding.Level = check.Warning
		}
		if fatal(finding) {
			faults = append(faults, describe(finding))
		}
	}
	if len(faults) > 0 {
		return fmt.Errorf("pods would not run: %s", strings.Join(faults, "; "))
	}
	return nil
}

func describe(finding check.Finding) string {
	return strings.ReplaceAll(fmt.Sprintf("%s: %s (%s)", finding.Check, finding.Message, finding.Fix), "\n", " ")
}
