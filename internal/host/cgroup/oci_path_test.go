package cgroup

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestResolveOCIPath(t *testing.T) {
	resolved, scope := ResolveOCIPath("kubepods-pod1.slice:cri-containerd:abc")
	assert.Equal(t, "/kubepods.slice/kubepods-pod1.slice/cri-containerd-abc.scope", resolved)
	assert.True(t, scope)
	resolved, scope = ResolveOCIPath("/a:b:c/abc")
	assert.Equal(t, "/a:b:c/abc", resolved)
	assert.False(t, scope)
}
