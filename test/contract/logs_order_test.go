package contract

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/test/testbed"
)

// logsPuppet is a container that prints what the test tells it to. A daemon reads the two streams from
// two pipes, and may swap them when it is busy. So each write waits until the one before is spooled.
type logsPuppet struct {
	*testbed.Container
	t      *testing.T
	orders *os.File
	// spools maps each spool file to the fdinfo of the shim's descriptor for it, on containerd.
	spools  map[string]string
	printed []string
}

func logsStartPuppet(t *testing.T, n *testbed.Node) *logsPuppet {
	control := t.TempDir()
	fifo := filepath.Join(control, "orders")
	n.MustRun("mkfifo", fifo)
	orders, err := os.OpenFile(fifo, os.O_RDWR, 0)
	require.NoError(t, err)
	t.Cleanup(func() { _ = orders.Close() })
	p := &logsPuppet{t: t, orders: orders, Container: n.RunPod().Start(testbed.Mount(control, "/control"),
		testbed.Shell(`while read -r fd text && [ $fd != exit ]; do echo -e "$text" >&$fd; done </control/orders`))}

	if testbed.IsDocker() {
		p.spools = map[string]string{n.Docker("inspect", "--format", "{{.LogPath}}", p.ID): ""}
		return p
	}
	p.spools = map[string]string{}
	descriptors, err := filepath.Glob("/proc/[0-9]*/fd/*")
	require.NoError(t, err)
	for _, descriptor := range descriptors {
		path, _ := os.Readlink(descriptor)
		if !strings.HasSuffix(path, "/stdout") && !strings.HasSuffix(path, "/stderr") || !strings.Contains(path, p.ID) {
			continue
		}
		if comm, _ := os.ReadFile(filepath.Join(descriptor, "../../comm")); bytes.HasPrefix(comm, []byte("containerd-shim")) {
			p.spools[path] = strings.Replace(descriptor, "/fd/", "/fdinfo/", 1)
		}
	}
	require.Len(t, p.spools, 2)
	return p
}

// write prints some lines to descriptor 1 or 2 in one write.
func (p *logsPuppet) write(fd, lines int) {
	for range lines {
		p.printed = append(p.printed, fmt.Sprintf("line-%04d", len(p.printed)))
	}
	_, err := fmt.Fprintln(p.orders, fd, strings.Join(p.printed[len(p.printed)-lines:], `\n`))
	require.NoError(p.t, err)
	for deadline := time.Now().Add(testbed.Patience); !p.spooled(p.printed[len(p.printed)-1]); time.Sleep(time.Millisecond) {
		require.True(p.t, time.Now().Before(deadline), "the line did not reach the spool")
	}
}

// spooled reports whether the line's write has returned. The descriptor's position moves only then.
func (p *logsPuppet) spooled(line string) bool {
	for path, fdinfo := range p.spools {
		if text, _ := os.ReadFile(path); bytes.Contains(text, []byte(line)) {
			info, _ := os.ReadFile(fdinfo)
			return fdinfo == "" || bytes.HasPrefix(info, fmt.Appendf(nil, "pos:\t%d\n", len(text)))
		}
	}
	return false
}

// runs prints runs of these many lines, to stdout and stderr in turn.
func (p *logsPuppet) runs(lengths ...int) {
	for i, length := range lengths {
		for range length {
			p.write(1+i%2, 1)
		}
	}
}

func (p *logsPuppet) exit() {
	_, err := fmt.Fprintln(p.orders, "exit")
	require.NoError(p.t, err)
}

// misplaced waits for the exit, and returns the lines that were logged after a later one.
func (p *logsPuppet) misplaced() (lines []string) {
	p.WaitExit()
	var logged []string
	for _, record := range p.Log() {
		if len(logged) > 0 && record.Text < slices.Max(logged) {
			lines = append(lines, record.Text)
		}
		logged = append(logged, record.Text)
	}
	require.ElementsMatch(p.t, p.printed, logged)
	return lines
}

func TestLogsKeepTheOrderBetweenStreams(t *testing.T) {
	p := logsStartPuppet(t, testbed.Use(t))
	for range 50 {
		p.runs(1, 1)
	}
	for range 10 {
		p.runs(3, 2, 1, 3)
	}
	p.WaitOutput(p.printed[len(p.printed)-1])
	p.runs(1, 1, 2, 1, 1)
	p.exit()
	// A server that is late may look while the kernel holds the shim up inside a write. That write
	// then overtakes the other stream's last run, which is short here.
	misplaced := p.misplaced()
	assert.LessOrEqual(t, len(misplaced), 3, "%v", misplaced)
}

func TestLogsKeepTheOrderWhileTheServerIsFrozen(t *testing.T) {
	n := testbed.Use(t)
	p := logsStartPuppet(t, n)
	n.Server.Freeze()
	p.runs(1, 1, 1, 1, 5, 2, 1, 9, 30, 1, 2)
	n.Server.Thaw()
	p.WaitOutput(p.printed[len(p.printed)-1])

	n.Server.Freeze()
	for _, length := range []int{2, 1, 4} {
		p.runs(length)
		p.write(2, 3)
	}
	p.exit()
	n.Server.Thaw()
	assert.Empty(t, p.misplaced())
}
