package testbed_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/criserver/criserver/test/testbed"
)

func TestDockerdReachesARestartedContainerdBeforeTheNextTest(t *testing.T) {
	testbed.OnlyOn(t, testbed.Docker, "only there does one daemon depend on another")
	t.Run("the restart", func(t *testing.T) { testbed.Use(t).Containerd.Stop() })
	assert.Equal(t, "served\n", testbed.Use(t).RunPod().Start().Sh("echo served"))
}
