package config

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestANamedPauseImageHasNoStandIn(t *testing.T) {
	assert.Equal(t, "registry.k8s.io/pause:3.10", mustLoad(t, "").FormerPauseImage)
	assert.Empty(t, mustLoad(t, "pod-infra-container-image: "+defaultPauseImage).FormerPauseImage)
	assert.Empty(t, mustLoad(t, "", "--pod-infra-container-image="+defaultPauseImage).FormerPauseImage)
}
