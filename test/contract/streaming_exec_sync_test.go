package contract

import (
	"context"
	"fmt"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

func streamSync(ctx context.Context, client *testbed.Client, container *testbed.Container, seconds int64, script string) (*runtimeapi.ExecSyncResponse, error) {
	return client.Runtime.ExecSync(ctx, &runtimeapi.ExecSyncRequest{ContainerId: container.ID, Cmd: []string{"sh", "-c", script}, Timeout: seconds})
}

func TestStreamingExecSyncTimeoutLeavesNoProcess(t *testing.T) {
	t.Parallel()
	n, ctx := testbed.Use(t), streamContext(t)
	container := n.RunPod().Start()
	var probes sync.WaitGroup
	for range 5 {
		probes.Go(func() {
			for range 4 {
				_, err := streamSync(ctx, n.Client, container, 1, "sleep 7002; echo late")
				assert.Equal(t, codes.DeadlineExceeded, status.Code(err), err)
			}
		})
	}
	probes.Wait()
	streamWaitGone(t, container, "sleep 7002")

	t.Log("a caller that gives up")
	leaving, leave := context.WithCancel(ctx)
	defer leave()
	probes.Go(func() { _, _ = streamSync(leaving, n.Client, container, 0, "sleep 7003 & touch /tmp/started; wait") })
	container.Sh("until [ -e /tmp/started ]; do sleep 0.05; done")
	leave()
	probes.Wait()
	streamWaitGone(t, container, "sleep 7003")
	assert.Equal(t, runtimeapi.ContainerState_CONTAINER_RUNNING, container.Status().GetState())
}

func TestStreamingExecSyncDoesNotWaitForABackgroundChild(t *testing.T) {
	t.Parallel()
	n := testbed.Use(t)
	container := n.RunPod().Start()
	response, err := streamSync(streamContext(t), n.Client, container, 60, "sleep 7004 & echo done")
	require.NoError(t, err)
	assert.Zero(t, response.GetExitCode())
	assert.Equal(t, "done\n", string(response.GetStdout()))
	assert.Zero(t, container.Exec("pgrep", "--full", "sleep 7004").ExitCode, "the child of a command that succeeded lives on")
}

// The child holds the output open, so both daemons finish with the command only after the timeout.
func TestStreamingExecSyncThatExitsJustBeforeItsTimeout(t *testing.T) {
	n := testbed.Use(t)
	container := n.RunPod().Start()
	const timeout, margin = 3 * time.Second, time.Second
	// On a busy machine the command itself can be late, and that is a true timeout.
	testbed.Eventually(t, "an exit within the last moments", func() error {
		// The container's clock counts whole seconds, so the call is timed to put the exit on one.
		exit := time.Now().Add(timeout + time.Second).Truncate(time.Second)
		time.Sleep(time.Until(exit.Add(margin - timeout)))
		script := fmt.Sprintf("sleep 7005 & until [ $(date +%%s) -ge %d ]; do sleep 0.02; done; echo done; exit 3", exit.Unix())
		response, err := streamSync(streamContext(t), n.Client, container, int64(timeout.Seconds()), script)
		if status.Code(err) == codes.DeadlineExceeded {
			return err
		}
		require.NoError(t, err)
		assert.EqualValues(t, 3, response.GetExitCode())
		assert.Equal(t, "done\n", string(response.GetStdout()))
		return nil
	})
}

func streamPeakKiB(t *testing.T, pid int) (peak int) {
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	require.NoError(t, err)
	_, figure, _ := strings.Cut(string(text), "VmHWM:")
	_, err = fmt.Sscan(figure, &peak)
	require.NoError(t, err)
	return peak
}

func streamSyncBoundsItsOutput(t *testing.T) {
	server := netOwnServer(testbed.Use(t))
	container := server.RunPod().Start()
	talk := func(mebibytes int) (peakKiB int) {
		flood := fmt.Sprintf("dd if=/dev/zero bs=1M count=%d status=none", mebibytes)
		// The client refuses a reply above 16 MiB, as kubelet does.
		response, err := streamSync(streamContext(t), server.Client, container, 0, fmt.Sprintf("echo out; echo err >&2; %s; %[1]s >&2; exit 3", flood))
		require.NoError(t, err)
		assert.EqualValues(t, 3, response.GetExitCode())
		for start, output := range map[string][]byte{"out\n": response.GetStdout(), "err\n": response.GetStderr()} {
			require.GreaterOrEqual(t, len(output), 1<<20, start)
			assert.Equal(t, start, string(output[:len(start)]))
		}
		return streamPeakKiB(t, server.Pid())
	}
	// Both replies are full, so only output that was kept and not sent can make the second peak far higher.
	full := talk(16)
	assert.Less(t, talk(100), 2*full)
}
