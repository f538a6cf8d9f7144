package runtime

import (
	"context"
	"io"
	"os"
	"strings"
	"syscall"

	types100 "github.com/containernetworking/cni/pkg/types/100"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/cridockerd"
	"github.com/criserver/criserver/internal/crilog"
	"github.com/criserver/criserver/internal/host"
	"github.com/criserver/criserver/internal/host/cgroup"
	"github.com/criserver/criserver/internal/lifecycle"
	"github.com/criserver/criserver/network"
	"github.com/criserver/criserver/proto/statev1"
)

// system is all that the core changes outside its own memory, apart from the daemon and the pods'
// plain files. Tests put fakes here, so that they need no root and can crash the core at any step.
type system struct {
	bootID     string
	pods       lifecycle.Records[*statev1.Pod]
	containers lifecycle.Records[*statev1.Container]
	cni        podNetwork
	criDockerd criDockerd
	followLog  func(source crilog.Source, logDir, logPath, cursorFile string) (logFollower, error)

	createNamespaces func(paths backend.Namespaces, hostname string, user *runtimeapi.UserNamespace) error
	pinNamespaces    func(paths backend.Namespaces, pid int) error
	pinned           func(paths backend.Namespaces) bool
	unpin            func(paths backend.Namespaces) error
	setSysctls       func(paths backend.Namespaces, sysctls map[string]string) error
	mountShm         func(path string, uid, gid int, mountLabel string) error
	unmountShm       func(path string) error

	signal           func(ctx context.Context, pid int, containerID string, signal syscall.Signal) bool
	killRuntimeExecs func(containerID string) error
	setOOMScore      func(containerID string, pid int, score int64) error
	// primeCgroupLock is cgroup.Primer's Begin.
	primeCgroupLock func() (end func())
	// prepareOOMWatch comes before a start, and returns the count that watchOOM takes.
	prepareOOMWatch func(group backend.Cgroup) (killsBefore uint64)
	watchOOM        func(group backend.Cgroup, killsBefore *uint64) oomWatch
}

// podNetwork is network.CNI.
type podNetwork interface {
	Ready() error
	Plan(podID, netNS string, config *runtimeapi.PodSandboxConfig, podCIDRs []string, cgroupPath string) (*network.Attachment, error)
	Add(ctx context.Context, attachment *network.Attachment) (ips []string, err error)
	Del(ctx context.Context, attachment *network.Attachment) error
	Result(attachment *network.Attachment) (*types100.Result, error)
	DelCached(ctx context.Context, podID string) error
	GC(ctx context.Context, livePodIDs func() []string) error
}

// criDockerd is cridockerd.Node.
type criDockerd interface {
	Pending(ctx context.Context, known func(id string) bool) (bool, error)
	Stopped(ctx context.Context) error
	Pods(ctx context.Context, facts *backend.Facts, known func(id string) bool) ([]cridockerd.Pod, error)
	Release(ctx context.Context, podID string) error
}

// logFollower is crilog.Follower.
type logFollower interface {
	Reopen() error
	Tap(ctx context.Context, stdout, stderr io.Writer) <-chan error
	Finish(ctx context.Context) error
	Close()
}

// oomWatch is host.OOMWatch.
type oomWatch interface {
	Refresh()
	End(unexplainedKill bool) (oomKilled bool)
	Close()
}

func realSystem(options Options) (system, error) {
	bootID, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return system{
		bootID: strings.TrimSpace(string(bootID)), pods: options.Store.Pods, containers: options.Store.Containers, cni: options.CNI,
		criDockerd: options.CRIDockerd,
		followLog: func(source crilog.Source, logDir, logPath, cursorFile string) (logFollower, error) {
			return options.Logs.Follow(source, logDir, logPath, cursorFile)
		},
		createNamespaces: network.CreateNamespaces, pinNamespaces: network.PinNamespaces, pinned: network.Pinned, unpin: network.Unpin,
		setSysctls: network.SetSysctls, mountShm: host.MountShm, unmountShm: host.UnmountShm,
		signal: host.Signal, killRuntimeExecs: host.KillRuntimeExecs, setOOMScore: host.SetOOMScore,
		primeCgroupLock: cgroup.NewPrimer().Begin, prepareOOMWatch: host.PrepareOOMWatch,
		watchOOM: func(group backend.Cgroup, killsBefore *uint64) oomWatch { return host.WatchOOM(group, killsBefore) },
	}, err
}
