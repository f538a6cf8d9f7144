package contract

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

// statsAwaitLayer waits until a layer takes about so many MiB, and returns its figures.
func statsAwaitLayer(t testing.TB, client *testbed.Client, c *testbed.Container, mebibytes uint64) *runtimeapi.FilesystemUsage {
	t.Helper()
	statsAwait(t, "the layer's size", max(mebibytes*statsMiB, 1), (mebibytes+1)*statsMiB, func() *runtimeapi.UInt64Value {
		return statsOf(t, client, c).GetWritableLayer().GetUsedBytes()
	})
	return statsOf(t, client, c).GetWritableLayer()
}

func TestStatsLayerFollowsWritesAndDeletes(t *testing.T) {
	t.Parallel()
	n := testbed.Use(t)
	c := n.RunPod().Start(testbed.Mount(t.TempDir(), "/volume"))
	fresh := statsOf(t, n.Client, c).GetWritableLayer()
	assert.Positive(t, fresh.GetTimestamp())
	assert.NotNil(t, fresh.GetUsedBytes())
	assert.DirExists(t, fresh.GetFsId().GetMountpoint())

	c.Sh(`set -e; mkdir /data; cd /data; touch $(seq 500)
		dd if=/dev/zero of=/volume/big bs=1M count=8; ln -s /volume/big to-volume; ln -s /usr to-host
		truncate -s 1G sparse; dd if=/dev/zero of=big bs=1M count=20; ln big again`)
	written := statsAwaitLayer(t, n.Client, c, 20)
	assert.Greater(t, written.GetTimestamp(), fresh.GetTimestamp())

	info, err := n.Images.ImageFsInfo(t.Context(), &runtimeapi.ImageFsInfoRequest{})
	require.NoError(t, err)
	require.NotEmpty(t, info.GetContainerFilesystems())
	assert.GreaterOrEqual(t, info.GetContainerFilesystems()[0].GetUsedBytes().GetValue(), written.GetUsedBytes().GetValue())

	inodes := func() *runtimeapi.UInt64Value { return statsOf(t, n.Client, c).GetWritableLayer().GetInodesUsed() }
	statsAwait(t, "inodes", 505, 550, inodes)
	c.Sh("rm -r /data")
	statsAwaitLayer(t, n.Client, c, 0)
	statsAwait(t, "inodes", 1, 45, inodes)
}

func TestStatsIdleAndExitedLayersAreNotMeasuredAgain(t *testing.T) {
	testbed.SameOnEveryStack(t)
	t.Parallel()
	n := testbed.Use(t)
	pod := n.RunPod()
	idle := pod.Start(testbed.Shell("dd if=/dev/zero of=/file bs=1M count=2; echo written; exec sleep 86400"))
	exited := pod.Start(testbed.Shell("dd if=/dev/zero of=/file bs=1M count=3"))
	busy := pod.Start(testbed.Shell("while sleep 0.5; do :; done"))
	idle.WaitOutput("written")
	exited.WaitExit()

	measuredAt := func(c *testbed.Container) int64 { return statsOf(t, n.Client, c).GetWritableLayer().GetTimestamp() }
	awaitRound := func() {
		last := measuredAt(busy)
		testbed.Eventually(t, "a busy container is measured again", func() error {
			if measuredAt(busy) == last {
				return fmt.Errorf("its figure is still from %d", last)
			}
			return nil
		})
	}
	// The first of these rounds may have begun before the two came to rest.
	awaitRound()
	awaitRound()
	awaitRound()
	idleAt, exitedAt := statsAwaitLayer(t, n.Client, idle, 2).GetTimestamp(), statsAwaitLayer(t, n.Client, exited, 3).GetTimestamp()
	awaitRound()
	awaitRound()
	assert.Equal(t, idleAt, measuredAt(idle))
	assert.Equal(t, exitedAt, measuredAt(exited))
	assert.Nil(t, statsOf(t, n.Client, exited).GetCpu())
}

func TestStatsSurviveARestart(t *testing.T) {
	n := testbed.Use(t)
	if testbed.IsDocker() && testbed.IsLatest() {
		// The other tests cover containerd's image store, which is this daemon's default.
		n.Daemon.Reconfigure(testbed.DaemonConfig{ClassicImageStore: true})
	}
	pod := n.RunPod()
	running := pod.Start()
	running.Sh("dd if=/dev/zero of=/file bs=1M count=2")
	exited := pod.Start(testbed.Shell("dd if=/dev/zero of=/file bs=1M count=3"))
	exited.WaitExit()
	n.Server.Kill()
	n.Server.Start()

	assert.Positive(t, statsOf(t, n.Client, running).GetMemory().GetWorkingSetBytes().GetValue())
	assert.Equal(t, "eth0", statsOfPod(t, n.Client, pod).GetNetwork().GetDefaultInterface().GetName())
	statsAwaitLayer(t, n.Client, running, 2)
	statsAwaitLayer(t, n.Client, exited, 3)
}
