package check

import (
	"context"
	"errors"
	"os"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/config"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/network"
)

// machine is a sound systemd node, for the faults that a test cannot give a real kernel.
type machine struct {
	config     *config.Config
	files      fstest.MapFS
	facts      backend.Facts
	connectErr error
	imageErr   error
	strangers  []string
	saved      string
}

const rootMount = "20 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n"

func soundMachine() *machine {
	m := &machine{
		config: config.Default(),
		files:  fstest.MapFS{},
		facts:  backend.Facts{Version: "26.1.5", APIVersion: "1.45", CgroupDriver: backend.Systemd, KeepsContainers: true},
	}
	m.write("sys/fs/cgroup/cgroup.controllers", "cpuset cpu io memory hugetlb pids\n")
	m.write("run/systemd/system/unit", "")
	m.write("proc/sys/net/ipv4/ip_forward", "1\n")
	m.write("proc/swaps", "Filename Type Size Used Priority\n")
	m.write("proc/self/mountinfo", rootMount+"21 20 8:2 / /var/lib/kube rw - ext4 /dev/sda2 rw\n")
	return m
}

func (m *machine) write(name, text string) { m.files[name] = &fstest.MapFile{Data: []byte(text)} }

func (m *machine) Connect(context.Context) (*backend.Facts, error) { return &m.facts, m.connectErr }
func (m *machine) Strangers(context.Context) ([]string, error)     { return m.strangers, nil }
func (m *machine) Image(context.Context, string) (*backend.Image, error) {
	return &backend.Image{}, m.imageErr
}

func (m *machine) check(t *testing.T) *Report {
	root := t.TempDir()
	require.NoError(t, os.CopyFS(root, m.files))
	return Run(t.Context(), Node{
		Config: m.config, Daemon: m, Root: root, KubeletDir: "/var/lib/kubelet",
		OtherDaemon: func(context.Context) ([]string, error) { return nil, nil },
		Network:     func(context.Context) (network.Report, error) { return network.Report{Network: "pods"}, nil },
		SavedDriver: func() (string, error) { return m.saved, nil },
	})
}

func problems(report *Report) (found []Finding) {
	for _, finding := range report.Findings {
		if finding.Level == Warning || finding.Level == Error {
			found = append(found, finding)
		}
	}
	return found
}

func TestSoundNodeHasNoProblem(t *testing.T) {
	m := soundMachine()
	assert.Empty(t, problems(m.check(t)))

	m.write("proc/swaps", "Filename\n/swap file 1 0 -2\n")
	m.write("var/lib/kubelet/config.yaml", "cgroupDriver: systemd\nfailSwapOn: false\n")
	m.config.Backend, m.imageErr = config.Containerd, errclass.NotFound.Errorf("no such image")
	assert.Empty(t, problems(m.check(t)))
}

func TestUnpackerOfEachSnapshotterIsNamed(t *testing.T) {
	m := soundMachine()
	said := func() (messages []string) {
		for _, finding := range m.check(t).Findings {
			if finding.Check == "unpack" {
				messages = append(messages, finding.Message)
			}
		}
		return messages
	}
	assert.Equal(t, []string{"Docker downloads and unpacks images itself"}, said())

	m.config.Backend = config.Containerd
	overlay := backend.Handler{Runtime: backend.HandlerRuntime{Snapshotter: "overlayfs"}, Unpack: backend.UnpackSideBySide}
	m.facts.Handlers = []backend.Handler{overlay, overlay, {Name: "lazy", Runtime: backend.HandlerRuntime{Snapshotter: "stargz"}}}
	require.Len(t, said(), 2)
	assert.Equal(t, "overlayfs: criserver unpacks layers while they arrive, 4 at once", said()[0])
	assert.Contains(t, said()[1], "stargz: containerd unpacks")
	m.facts.Handlers[0].Unpack = backend.UnpackInOrder
	assert.Contains(t, said()[0], "one at a time")
}

func TestEachFaultIsOneFindingWithItsFix(t *testing.T) {
	for name, c := range map[string]struct {
		fault func(*machine)
		want  Finding
	}{
		"daemon away": {
			func(m *machine) { m.connectErr = errors.New("connection refused") },
			Finding{"daemon", Error, "connection refused", "systemctl start docker"},
		},
		"no live-restore": {
			func(m *machine) { m.facts.KeepsContainers = false },
			Finding{"live-restore", Warning, "ends every pod", `"live-restore": true`},
		},
		"cgroup v1": {
			func(m *machine) {
				delete(m.files, "sys/fs/cgroup/cgroup.controllers")
				m.write("proc/self/mountinfo", rootMount+"30 20 0:9 / /sys/fs/cgroup/all rw - cgroup cgroup rw,cpu,cpuacct,cpuset,memory,pids\n")
			},
			Finding{"cgroups", Warning, "cgroup v1", "unified_cgroup_hierarchy=1"},
		},
		"no memory controller": {
			func(m *machine) { m.write("sys/fs/cgroup/cgroup.controllers", "cpuset cpu pids") },
			Finding{"controllers", Error, "controllers: memory", "cgroup_enable=memory"},
		},
		"driver disagrees with Docker's": {
			func(m *machine) { m.config.CgroupDriver = backend.Cgroupfs },
			Finding{"cgroup-driver", Error, "Docker uses systemd", "Unset cgroup-driver"},
		},
		"cgroupfs under systemd": {
			func(m *machine) { m.facts.CgroupDriver = backend.Cgroupfs },
			Finding{"cgroup-driver", Warning, "cgroupfs (Docker's own)", "native.cgroupdriver=systemd"},
		},
		"saved driver needs systemd": {
			func(m *machine) {
				m.config.Backend, m.saved = config.Containerd, backend.Systemd
				delete(m.files, "run/systemd/system/unit")
			},
			Finding{"cgroup-driver", Error, "saved by an earlier run", "cgroup-driver: cgroupfs"},
		},
		"kubelet has the other driver": {
			func(m *machine) { m.write("var/lib/kubelet/config.yaml", "cgroupDriver: cgroupfs") },
			Finding{"cgroup-driver", Warning, "kubelet is configured for cgroupfs", "cgroupDriver: systemd"},
		},
		"no forwarding": {
			func(m *machine) { m.write("proc/sys/net/ipv4/ip_forward", "0\n") },
			Finding{"ip-forwarding", Warning, "is off", "net.ipv4.ip_forward=1"},
		},
		"private mount": {
			func(m *machine) {
				m.write("proc/self/mountinfo", rootMount+"21 20 8:2 / /var rw master:1 - ext4 /dev/sda2 rw\n")
			},
			Finding{"propagation", Warning, "not on a shared mount", "mount --make-rshared /var,"},
		},
		"swap": {
			func(m *machine) { m.write("proc/swaps", "Filename\n/swap file 1 0 -2\n") },
			Finding{"swap", Warning, "swap is on", "failSwapOn: false"},
		},
		"no pause image": {
			func(m *machine) { m.imageErr = errclass.NotFound.Errorf("no such image") },
			Finding{"pause-image", Warning, "pause:3.10.2 is absent", "pod-infra-container-image"},
		},
		"another server's pods": {
			func(m *machine) { m.strangers = strings.Fields("a b c d e f g") },
			Finding{"other-cri", Error, "a, b, c, d, e and 2 more", "criserver migrate"},
		},
		"another server's pods, allowed": {
			func(m *machine) { m.strangers, m.config.AllowOtherCRIPods = []string{"etcd"}, true },
			Finding{"other-cri", Warning, ": etcd", "criserver migrate"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			m := soundMachine()
			c.fault(m)
			report := m.check(t)
			found := problems(report)
			require.Len(t, found, 1)
			assert.Equal(t, c.want.Check, found[0].Check)
			assert.Equal(t, c.want.Level, found[0].Level)
			assert.Contains(t, found[0].Message, c.want.Message)
			assert.Contains(t, found[0].Fix, c.want.Fix)
			assert.Equal(t, c.want.Level != Error, report.PodsCanRun())

			var text strings.Builder
			require.NoError(t, report.WriteText(&text))
			assert.Contains(t, text.String(), c.want.Fix)
			assert.Equal(t, report.PodsCanRun(), strings.Contains(text.String(), "Pods can run"))
		})
	}
}
