package contract

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/test/testbed"
)

func TestFormerPauseImageServesUntilTheDefaultArrives(t *testing.T) {
	testbed.SameOnEveryStack(t)
	n := testbed.Use(t)
	n.Server.ReconfigureWithDefaultPause("--pause=always")
	imageRemove(t, n.Client, testbed.PauseImage)
	n.Pull(testbed.FormerPauseImage)

	container := n.RunPod().Start()
	require.Nil(t, imageStatus(t, n.Client, testbed.PauseImage), "no pull was made")
	assert.True(t, imageStatus(t, n.Client, testbed.FormerPauseImage).GetPinned())
	assert.Equal(t, testbed.FormerPauseImage, n.Crictl("info", "--output", "go-template", "--template", "{{.config.sandboxImage}}"))
	assert.Contains(t, runNodeCheck(t, n).findings["pause-image/ok"], testbed.FormerPauseImage+" is present")
	named := runNodeCheck(t, n, "--pause=always", "--pod-infra-container-image="+testbed.PauseImage)
	assert.Contains(t, named.findings["pause-image/warning"], testbed.PauseImage+" is absent")

	n.Pull(testbed.PauseImage)
	assert.True(t, imageStatus(t, n.Client, testbed.PauseImage).GetPinned())
	assert.False(t, imageStatus(t, n.Client, testbed.FormerPauseImage).GetPinned())
	imageRemove(t, n.Client, testbed.FormerPauseImage)
	assert.Equal(t, "alive", container.Sh("printf alive"))
	n.RunPod()
	assert.Nil(t, imageStatus(t, n.Client, testbed.FormerPauseImage))
}
