package contract

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

// logsCounter is a container that prints numbered lines to both streams until it is told to stop.
type logsCounter struct {
	*testbed.Container
	t       *testing.T
	control string
	rotated []string
}

func logsStartCounter(t *testing.T, pod *testbed.Pod) *logsCounter {
	control := t.TempDir()
	return &logsCounter{t: t, control: control, Container: pod.Start(testbed.Mount(control, "/control"), testbed.Shell(`n=0
		until [ -e /control/stop ]; do
			seq $((n+1)) $((n+200)); seq $((n+1)) $((n+200)) >&2; n=$((n+200)); usleep 5000
		done
		echo $n >/control/count`))}
}

func (c *logsCounter) rename() string {
	name := c.LogPath() + "." + strconv.Itoa(len(c.rotated))
	require.NoError(c.t, os.Rename(c.LogPath(), name))
	c.rotated = append(c.rotated, name)
	return name
}

func (c *logsCounter) reopen(client *testbed.Client) error {
	_, err := client.Runtime.ReopenContainerLog(c.t.Context(), &runtimeapi.ReopenContainerLogRequest{ContainerId: c.ID})
	return err
}

func (c *logsCounter) awaitGrowth() {
	before := logsSize(c.t, c.LogPath())
	testbed.Eventually(c.t, "the log grows", func() error {
		if logsSize(c.t, c.LogPath()) == before {
			return fmt.Errorf("it is still %d bytes", before)
		}
		return nil
	})
}

// stop ends the container without the server's help, and returns how many lines it printed.
func (c *logsCounter) stop() (count int) {
	require.NoError(c.t, os.WriteFile(filepath.Join(c.control, "stop"), nil, 0o600))
	testbed.Eventually(c.t, "the container stops", func() error {
		text, _ := os.ReadFile(filepath.Join(c.control, "count"))
		_, err := fmt.Sscanf(string(text), "%d\n", &count)
		return err
	})
	return count
}

// requireEachLineOnce checks all the log's files together, as soon as the status says EXITED.
func (c *logsCounter) requireEachLineOnce(count int) {
	c.WaitExit()
	records := testbed.ReadLog(c.t, append(c.rotated, c.LogPath())...)
	for _, stream := range []string{"stdout", "stderr"} {
		logsRequireSequence(c.t, testbed.JoinLog(records, stream), count)
	}
}

func logsRequireSequence(t *testing.T, text string, last int) {
	t.Helper()
	next := 1
	for line := range strings.Lines(text) {
		if line != strconv.Itoa(next)+"\n" {
			require.Failf(t, "wrong line", "want %d, got %q", next, line)
		}
		next++
	}
	require.Equal(t, last, next-1, "the last line")
}

func logsSize(t *testing.T, path string) int64 {
	info, err := os.Stat(path)
	require.NoError(t, err)
	return info.Size()
}

func TestLogsAreExactAndCompleteAtExit(t *testing.T) {
	t.Parallel()
	n := testbed.Use(t)
	began := time.Now()
	c := n.RunPod().Start(testbed.Shell(`say() { head -c 102400 /dev/zero | tr '\0' x; printf '\n\n<"\\\377\000\r\nlast'; }; say; say >&2`))
	logPath := c.WaitExit().GetLogPath()
	records := testbed.ReadLog(t, logPath)

	notUTF8 := "\xff"
	if testbed.IsDocker() {
		notUTF8 = "\uFFFD"
	}
	tags := map[string]string{}
	for _, record := range records {
		tags[record.Stream] += map[bool]string{true: "P", false: "F"}[record.Partial]
		assert.LessOrEqual(t, len(record.Text), 16<<10)
		assert.WithinRange(t, record.Time, began, time.Now())
	}
	for _, stream := range []string{"stdout", "stderr"} {
		rest, whole := strings.CutPrefix(testbed.JoinLog(records, stream), strings.Repeat("x", 100<<10))
		require.True(t, whole, "the long line of %s", stream)
		assert.Equal(t, "\n\n<\"\\"+notUTF8+"\x00\r\nlast", rest)
		assert.Equal(t, "PPPPPPFFFP", tags[stream])
	}
	info, err := os.Lstat(logPath)
	require.NoError(t, err)
	assert.True(t, info.Mode().IsRegular())
	assert.Zero(t, info.Mode().Perm()&0o007, "others can read the log")
}

func TestLogsOfATerminal(t *testing.T) {
	t.Parallel()
	n := testbed.Use(t)
	result := n.RunPod().RunToExit(testbed.Shell("echo out; echo err >&2"), func(config *runtimeapi.ContainerConfig) { config.Tty = true })
	assert.Equal(t, testbed.Result{Stdout: "out\r\nerr\r\n"}, result)
}

func logsRotateTwentyTimes(t *testing.T, n *testbed.Node) {
	c := logsStartCounter(t, n.RunPod())
	sizes := map[string]int64{}
	for range 20 {
		c.awaitGrowth()
		old := c.rename()
		require.NoError(t, c.reopen(n.Client))
		require.FileExists(t, c.LogPath())
		sizes[old] = logsSize(t, old)
	}
	c.requireEachLineOnce(c.stop())
	for old, size := range sizes {
		assert.Equal(t, size, logsSize(t, old), "a file grew after its reopen")
	}

	c.rename()
	assert.Equal(t, codes.FailedPrecondition, status.Code(c.reopen(n.Client)))
	assert.NoFileExists(t, c.LogPath(), "a refused reopen must not make a file")
}

func TestLogsRotate(t *testing.T) {
	n := testbed.Use(t)
	logsRotateTwentyTimes(t, n)
	if testbed.IsDocker() {
		n.Daemon.Reconfigure(testbed.DaemonConfig{LogDriver: "local"})
		logsRotateTwentyTimes(t, n)
	}
}

func TestLogsSurviveKillsAndRotations(t *testing.T) {
	n := testbed.Use(t)
	c := logsStartCounter(t, n.RunPod())
	random := rand.New(rand.NewPCG(1, 2))
	for round := range 9 {
		c.awaitGrowth()
		time.Sleep(time.Duration(random.IntN(40)) * time.Millisecond)
		switch round % 3 {
		case 0:
			n.Server.Kill()
			n.Server.Start()
		case 1:
			// kubelet renames while the server is down, and asks once it is back.
			n.Server.Kill()
			c.rename()
			n.Server.Start()
			require.NoError(t, c.reopen(n.Client))
		case 2:
			// The reply to a reopen is lost with the server, so kubelet renames the old file back.
			old := c.rename()
			require.NoError(t, c.reopen(n.Client))
			c.awaitGrowth()
			n.Server.Kill()
			require.NoError(t, os.Rename(old, c.LogPath()))
			c.rotated = c.rotated[:len(c.rotated)-1]
			n.Server.Start()
		}
	}
	n.Server.Kill()
	count := c.stop()
	n.Server.Start()
	c.requireEachLineOnce(count)
}

func TestLogsBeyondTheSpool(t *testing.T) {
	const lines = 200_000
	n := testbed.Use(t)
	var flags []string
	if testbed.IsDocker() {
		flags = []string{"--docker-log-spool-size=1Mi"}
	}
	server, endpoint := metricsServer(t, n, flags...)
	control := t.TempDir()
	c := server.RunPod().Start(testbed.Mount(control, "/control"), testbed.Shell(fmt.Sprintf(
		"echo 1; until [ -e /control/go ]; do usleep 20000; done; seq 2 %d; touch /control/done", lines)))
	c.WaitOutput("1")
	server.Kill()
	require.NoError(t, os.WriteFile(filepath.Join(control, "go"), nil, 0o600))
	testbed.Eventually(t, "the container prints with no reader", func() error {
		_, err := os.Stat(filepath.Join(control, "done"))
		return err
	})
	server.Start()
	c.WaitExit()

	stdout, _ := c.Output()
	lost := endpoint.scrape("/metrics").sum("criserver_log_lost_bytes_total")
	if !testbed.IsDocker() {
		logsRequireSequence(t, stdout, lines)
		assert.Zero(t, lost)
		kibibytes, err := strconv.Atoi(strings.Fields(n.MustRun("du", "-sk", server.Root))[0])
		require.NoError(t, err)
		assert.Less(t, kibibytes<<10, len(stdout)/2, "the spool was not trimmed")
		return
	}
	kept := strings.TrimPrefix(stdout, "1\n")
	count := strings.Count(kept, "\n")
	assert.InDelta(t, lines/2, count, lines/2-5000, "a spool of 1 MiB holds about ten thousand lines")
	assert.True(t, strings.HasSuffix(kept, fmt.Sprintf("\n%d\n", lines)))
	assert.Positive(t, lost)
}

func TestLogsWaitOutAFullDisk(t *testing.T) {
	t.Parallel()
	n := testbed.Use(t)
	disk := t.TempDir()
	n.MustRun("mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", disk)
	t.Cleanup(func() { n.MustRun("umount", "--lazy", disk) })
	pod := n.RunPod(func(config *runtimeapi.PodSandboxConfig) { config.LogDirectory = disk })
	c := pod.Start(testbed.Shell("seq 50000"))
	assert.Zero(t, c.WaitExit().GetExitCode())

	n.MustRun("mount", "-o", "remount,size=16m", disk)
	c.WaitOutput("\n50000\n")
	stdout, _ := c.Output()
	logsRequireSequence(t, stdout, 50_000)
}

func TestLogsStayInsideTheirDirectory(t *testing.T) {
	testbed.SameOnEveryStack(t)
	t.Parallel()
	n := testbed.Use(t)
	pod, outside := n.RunPod(), t.TempDir()
	require.NoError(t, os.Symlink(outside, filepath.Join(pod.Config.GetLogDirectory(), "link")))
	for _, path := range []string{"../../../.." + outside + "/0.log", "link/0.log"} {
		_, err := pod.TryStart(testbed.Command("echo", "escaped"), func(config *runtimeapi.ContainerConfig) { config.LogPath = path })
		assert.Equal(t, codes.InvalidArgument, status.Code(err), path)
		assert.ErrorContains(t, err, "log_path")
	}
	assert.NoFileExists(t, filepath.Join(outside, "0.log"))
}
