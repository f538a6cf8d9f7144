// Package check looks at a node and says what would keep pods from running on it. It changes nothing.
package check

import (
	"context"
	"fmt"
	"slices"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/config"
	"github.com/criserver/criserver/internal/cridockerd"
	"github.com/criserver/criserver/internal/spec"
	"github.com/criserver/criserver/network"
)

// Level is how much a finding matters.
type Level string

// The levels. Only Error means that pods would not run.
const (
	OK      Level = "ok"
	Note    Level = "note"
	Warning Level = "warning"
	Error   Level = "error"
)

// Finding is one fact about the node. Every warning and error has a fix.
type Finding struct {
	Check   string `json:"check"`
	Level   Level  `json:"level"`
	Message string `json:"message"`
	Fix     string `json:"fix,omitempty"`
}

// Daemon is the part of a backend that only reads.
type Daemon interface {
	Connect(ctx context.Context) (*backend.Facts, error)
	Strangers(ctx context.Context) ([]string, error)
	Image(ctx context.Context, name string) (*backend.Image, error)
}

// CRIDockerd is the part of cridockerd.Node that only reads.
type CRIDockerd interface {
	Stopped(ctx context.Context) error
	Pods(ctx context.Context, facts *backend.Facts, known func(id string) bool) ([]cridockerd.Pod, error)
}

// Node is what there is to look at.
type Node struct {
	Config *config.Config
	Daemon Daemon
	// OtherDaemon names the pod containers on the daemon which is not the backend's.
	OtherDaemon func(context.Context) ([]string, error)
	// CRIDockerd and Adopted are needed only where pods are to be adopted.
	CRIDockerd CRIDockerd
	Adopted    func(id string) bool
	// Network returns what it could learn, and what is wrong.
	Network func(context.Context) (network.Report, error)
	// Root is the node's root directory.
	Root string
	// SavedDriver returns the cgroup driver that the server has saved, if any.
	SavedDriver func() (string, error)
	// KubeletDir has no link in it.
	KubeletDir string
	// SELinux is set if the kernel has it enabled.
	SELinux bool
	Rlimits spec.RlimitCeilings
}

// Report is the findings, in the order that an operator should deal with them.
type Report struct {
	Findings []Finding
	// OnlyForHandler has the findings that concern just the pods of one runtime handler, which is not the default.
	OnlyForHandler map[Finding]string
}

// Run makes every check.
func Run(ctx context.Context, node Node) *Report {
	r := &Report{OnlyForHandler: map[Finding]string{}}
	for _, warning := range node.Config.Warnings {
		r.add("configuration", Warning, "Remove it, or do as this says.", "%s", warning)
	}
	facts := r.daemon(ctx, node)
	r.cgroups(node)
	r.cgroupDriver(node, facts)
	r.cni(ctx, node)
	r.forwarding(node)
	r.propagation(node)
	r.swap(node)
	r.settings(node, facts)
	r.nriSocket(ctx, node)
	r.registries(ctx, node)
	if facts != nil {
		r.criPlugin(node, facts)
		r.pauseImage(ctx, node)
		r.pinnedImages(ctx, node)
		r.otherCRIPods(ctx, node, facts)
		r.handlers(node, facts)
		r.unpacking(node.Config, facts)
		r.features(facts)
	}
	return r
}

// PodsCanRun reports whether no finding is an error.
func (r *Report) PodsCanRun() bool {
	return !slices.ContainsFunc(r.Findings, func(f Finding) bool { return f.Level == Error })
}

func (r *Report) add(check string, level Level, fix, format string, args ...any) {
	r.Findings = append(r.Findings, Finding{Check: check, Level: level, Message: fmt.Sprintf(format, args...), Fix: fix})
}

func (r *Report) ok(check, format string, args ...any) { r.add(check, OK, "", format, args...) }
