package confine

import (
	"cmp"
	"fmt"
	"sync"

	"github.com/opencontainers/selinux/go-selinux"
	"github.com/opencontainers/selinux/go-selinux/label"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
)

// SELinuxMode is the setting selinux. Any value but these two is auto: on where it can be.
type SELinuxMode string

// The modes.
const (
	SELinuxOn  SELinuxMode = "on"
	SELinuxOff SELinuxMode = "off"
)

// SELinux decides whether new pods get labels. A pod keeps its own, for later containers too, if the mode changes.
type SELinux struct {
	Mode     SELinuxMode
	InKernel bool
}

// CheckKernel fails if SELinux is required, and the kernel lacks it.
func (s SELinux) CheckKernel() error {
	if s.Mode == SELinuxOn && !s.InKernel {
		return errclass.WrongState.Errorf("selinux is on, but this node's kernel has SELinux disabled or lacks it (enable it, or set selinux to auto)")
	}
	return nil
}

// CheckDaemon fails if SELinux is required, and the daemon would not apply it.
func (s SELinux) CheckDaemon(facts *backend.Facts) error {
	if s.Mode == SELinuxOn && facts.IgnoresSELinux {
		return errclass.WrongState.Errorf(`selinux is on, but Docker has SELinux off (set "selinux-enabled": true in daemon.json and restart Docker, or set selinux to auto)`)
	}
	return nil
}

// initLabels reads the node's policy. Tests replace it, so that they need no kernel with SELinux.
var initLabels = label.InitLabels

// Labels are SELinux labels. They are empty where SELinux is absent or switched off.
type Labels struct{ Process, Mount string }

// levels counts the pods at each level, because pods may ask for the same one and the library keeps a set.
var levels = struct {
	sync.Mutex
	pods map[string]int
}{pods: map[string]int{}}

// PodLabels returns a pod's labels, at a level that no other pod has unless options name one. Release them with the pod.
func (s SELinux) PodLabels(options *runtimeapi.SELinuxOption) (Labels, error) {
	if s.Mode == SELinuxOff || !s.InKernel {
		return Labels{}, nil
	}
	process, mount, err := initLabels(nil)
	if err != nil {
		return Labels{}, fmt.Errorf("choose an SELinux level: %w", err)
	}
	labels, err := Labels{process, mount}.with(options)
	if err != nil || options.GetLevel() != "" {
		selinux.ReleaseLabel(process)
	}
	if err == nil {
		labels.Reserve()
	}
	return labels, err
}

// Reserve keeps new pods from being given this level.
func (l Labels) Reserve() { l.count(1) }

// Release undoes PodLabels or Reserve.
func (l Labels) Release() { l.count(-1) }

func (l Labels) count(change int) {
	context, err := selinux.NewContext(l.Process)
	if l.Process == "" || err != nil {
		return
	}
	level := context["level"]
	levels.Lock()
	defer levels.Unlock()
	if levels.pods[level] += change; levels.pods[level] > 0 {
		_ = selinux.ReserveLabelV2(l.Process) // It fails only when the level is reserved already.
		return
	}
	delete(levels.pods, level)
	selinux.ReleaseLabel(l.Process)
}

// with replaces the parts that options set. Files keep their role and type.
func (l Labels) with(options *runtimeapi.SELinuxOption) (Labels, error) {
	if l.Process == "" || options == nil {
		return l, nil
	}
	changed, err := l.replace(options)
	if err == nil {
		err = selinux.SecurityCheckContext(changed.Process)
	}
	if err != nil {
		return Labels{}, errclass.Invalid.Errorf("selinux_options do not make a label that this node's policy knows: %w", err)
	}
	return changed, nil
}

func (l Labels) replace(options *runtimeapi.SELinuxOption) (Labels, error) {
	process, err := selinux.NewContext(l.Process)
	if err != nil {
		return l, err
	}
	mount, err := selinux.NewContext(l.Mount)
	if err != nil {
		return l, err
	}
	process["role"] = cmp.Or(options.GetRole(), process["role"])
	process["type"] = cmp.Or(options.GetType(), process["type"])
	for _, context := range []selinux.Context{process, mount} {
		context["user"] = cmp.Or(options.GetUser(), context["user"])
		context["level"] = cmp.Or(options.GetLevel(), context["level"])
	}
	return Labels{process.Get(), mount.Get()}, nil
}
