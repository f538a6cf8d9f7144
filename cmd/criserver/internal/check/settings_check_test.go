package check

import (
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/internal/cniconf"
	"github.com/criserver/criserver/internal/config"
)

func TestSettingsAgainstTheNode(t *testing.T) {
	template := func(files ...string) func(*machine, *Node) {
		return func(m *machine, _ *Node) {
			m.config.CNIConfTemplate = "/etc/pods.tmpl"
			for _, file := range files {
				m.write("etc/cni/net.d/"+file, "{}")
			}
		}
	}
	for name, c := range map[string]struct {
		change func(*machine, *Node)
		// want has no Check where nothing is to be said.
		want Finding
	}{
		"the defaults": {func(m *machine, _ *Node) { m.facts.IgnoresSELinux, m.facts.ForcesImageVolumes = true, true }, Finding{}},
		"a limit that fits": {
			func(m *machine, _ *Node) { m.config.DefaultUlimits = []string{"nofile=-1:-1"} },
			Finding{Check: "ulimits", Level: OK, Message: "nofile=-1:-1"},
		},
		"more files than the kernel allows": {
			func(m *machine, _ *Node) { m.config.DefaultUlimits = []string{"nofile=1024:65537"} },
			Finding{Check: "ulimits", Level: Error, Message: "fs.nr_open, 65536"},
		},
		"a limit that cannot be raised": {
			func(m *machine, n *Node) {
				m.config.DefaultUlimits, n.Rlimits.Hard = []string{"memlock=-1:-1"}, map[string]uint64{"RLIMIT_MEMLOCK": 4096}
			},
			Finding{Check: "ulimits", Level: Warning, Message: "memlock cannot be above 4096"},
		},
		"SELinux on, and not in the kernel": {
			func(m *machine, _ *Node) { m.config.SELinux = config.SELinuxOn },
			Finding{Check: "selinux", Level: Error, Message: "kernel"},
		},
		"SELinux on, and not in Docker": {
			func(m *machine, n *Node) {
				m.config.SELinux, n.SELinux, m.facts.IgnoresSELinux = config.SELinuxOn, true, true
			},
			Finding{Check: "selinux", Level: Error, Message: `"selinux-enabled": true`},
		},
		"SELinux off, and in the kernel": {
			func(m *machine, n *Node) { m.config.SELinux, n.SELinux = config.SELinuxOff, true },
			Finding{Check: "selinux", Level: Note, Message: "no labels"},
		},
		"SELinux found": {func(_ *machine, n *Node) { n.SELinux = true }, Finding{Check: "selinux", Level: OK, Message: "get SELinux labels"}},
		"volumes that Docker makes anyway": {
			func(m *machine, _ *Node) { m.config.IgnoreImageVolumes, m.facts.ForcesImageVolumes = true, true },
			Finding{Check: "image-volumes", Level: Warning, Message: "has no effect"},
		},
		"no limit on lines":       {func(m *machine, _ *Node) { m.config.MaxLogLineSize = 0 }, Finding{Check: "log-lines", Level: Note, Message: "16 MiB"}},
		"a template that waits":   {template(), Finding{Check: "cni-template", Level: Note, Message: "not ready until"}},
		"a template in use":       {template(cniconf.RenderedFile), Finding{Check: "cni-template", Level: OK, Message: "was written"}},
		"a template that is idle": {template("05-cilium.conflist"), Finding{Check: "cni-template", Level: Note, Message: "is not used"}},
		"a kernel without volatile": {
			func(m *machine, _ *Node) {
				m.config.Backend = config.Containerd
				m.write("proc/sys/kernel/osrelease", "5.4.0-200-generic\n")
			},
			Finding{Check: "volatile-layers", Level: Note, Message: "Linux 5.10"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			m := soundMachine()
			m.write("proc/sys/fs/nr_open", "65536\n")
			node := Node{Config: m.config, Root: t.TempDir()}
			c.change(m, &node)
			require.NoError(t, os.CopyFS(node.Root, m.files))
			var report Report
			report.settings(node, &m.facts)
			if c.want.Check == "" {
				assert.Empty(t, report.Findings)
				return
			}
			require.Len(t, report.Findings, 1)
			found := report.Findings[0]
			assert.Equal(t, c.want.Check, found.Check)
			assert.Equal(t, c.want.Level, found.Level)
			assert.Contains(t, found.Message, c.want.Message)
			assert.Equal(t, len(problems(&report)) > 0, found.Fix != "")
		})
	}
}
