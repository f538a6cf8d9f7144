package testbed_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/criserver/criserver/test/testbed"
)

func TestDockerdReachesARestartedContainerdBeforeTheNextTest(t *testing.T) {
	testbed.OnlyOn(t, testbed.Docker, "only there does one daemon depend on another")
	t.Run("the restart", func(t *testing.T) {
		n := testbed.Use(t)
		n.Containerd.Stop()
		// This makes a dial fail, which begins dockerd's backoff. Docker 20.10 waits for containerd instead of answering.
		n.Run("timeout", "0.3", "docker", "version")
	})
	assert.Equal(t, "served\n", testbed.Use(t).RunPod().Start().Sh("echo served"))
}
