package containerd

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestCgroupPath(t *testing.T) {
	resolved, scope := cgroupPath("kubepods-pod1.slice:cri-containerd:abc")
	assert.Equal(t, "/kubepods.slice/kubepods-pod1.slice/cri-containerd-abc.scope", resolved)
	assert.True(t, scope)
	resolved, scope = cgroupPath("/a:b:c/abc")
	assert.Equal(t, "/a:b:c/abc", resolved)
	assert.False(t, scope)
}
