package contract

import (
	"encoding/json"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/test/testbed"
)

func imagePullInBackground(t *testing.T, client *testbed.Client, ref string) <-chan error {
	result := make(chan error, 1)
	go func() {
		_, err := imagePull(t, client, ref, nil)
		result <- err
	}()
	return result
}

func imagePullOutlastsAFrozenServer(t *testing.T) {
	n := testbed.Use(t)
	server := netOwnServer(n, fmt.Sprint("--image-pull-progress-deadline=", imageStallLimit))
	pushed := imageOfSize(n, 1<<20)
	release := n.Registry.Stall(pushed.Layer)
	result := imagePullInBackground(t, server.Client, pushed.Ref)
	imageWaitDownloads(t, n, pushed.Layer, 1)
	server.Freeze()
	time.Sleep(imageStallLimit + time.Second)
	server.Thaw()
	release()
	require.NoError(t, <-result)
}

func TestDockerPullThatWaitsItsTurnIsNotStalled(t *testing.T) {
	testbed.OnlyOn(t, testbed.Docker, "the queue of downloads is Docker's")
	deadline := fmt.Sprint("--image-pull-progress-deadline=", imageStallLimit)
	t.Run("behind Docker's limit", func(t *testing.T) {
		onDockerNode(t, func(n *testbed.Node) {
			n.Daemon.Reconfigure(testbed.DaemonConfig{Settings: map[string]json.RawMessage{"max-concurrent-downloads": []byte("1")}})
			imagePullBehindASlowOne(t, n, netOwnServer(n, deadline), imageOfSize(n, 1<<20), func() {})
		})
	})
	// A layer that gets no bytes is reported just as a queued one is when Docker does not say "Waiting".
	t.Run("when Docker does not say so", func(t *testing.T) {
		onDockerNode(t, func(n *testbed.Node) {
			var server *testbed.Server
			if testbed.IsLatest() {
				// This Docker's containerd store has no queue yet.
				server = dockerPosingAs(t, n, "29.7.0", 55, deadline)
			} else {
				server = netOwnServer(n, deadline)
			}
			behind := imageOfSize(n, 1<<20)
			imagePullBehindASlowOne(t, n, server, behind, n.Registry.Stall(behind.Layer))
		})
	})
}

// imagePullBehindASlowOne has server pull an image while another download goes on for longer than the deadline.
func imagePullBehindASlowOne(t *testing.T, n *testbed.Node, server *testbed.Server, behind testbed.PushedImage, release func()) {
	t.Helper()
	ahead := imageOfSize(n, 32<<20)
	n.Registry.Slow(ahead.Layer, 1<<20)
	first := imagePullInBackground(t, n.Client, ahead.Ref)
	imageWaitDownloads(t, n, ahead.Layer, 1)
	second := imagePullInBackground(t, server.Client, behind.Ref)
	time.Sleep(imageStallLimit + 2*time.Second)
	release()
	n.Registry.Slow(ahead.Layer, 0)
	require.NoError(t, <-first)
	require.NoError(t, <-second)
}
