package runtime

import (
	"testing"

	"github.com/stretchr/testify/assert"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

func TestKubeletsRetryHasTheSameDigest(t *testing.T) {
	try := func(terminationLog, dataDir string, variables ...string) string {
		config := &runtimeapi.ContainerConfig{
			Annotations: map[string]string{"io.kubernetes.container.terminationMessagePath": "/dev/termination-log"},
			Mounts:      []*runtimeapi.Mount{{ContainerPath: "/dev/termination-log", HostPath: terminationLog}, {ContainerPath: "/data", HostPath: dataDir}},
		}
		for _, name := range variables {
			config.Envs = append(config.Envs, &runtimeapi.KeyValue{Key: name})
		}
		digest := containerDigest(config)
		assert.Equal(t, terminationLog, config.GetMounts()[0].GetHostPath(), "the request is left as it is")
		return digest
	}
	first := try("/logs/1", "/data", "A", "B")
	assert.Equal(t, first, try("/logs/2", "/data", "B", "A"))
	assert.NotEqual(t, first, try("/logs/1", "/other", "A", "B"))
	assert.NotEqual(t, first, try("/logs/1", "/data", "A"))
}
