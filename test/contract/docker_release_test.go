package contract

import (
	"encoding/hex"
	"path/filepath"
	"strings"
	"testing"

	"github.com/docker/docker/api/types/mount"
	"github.com/stretchr/testify/assert"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

// dockerPosingAs starts a server that takes the node's Docker for another release, with API 1.minor.
func dockerPosingAs(t *testing.T, n *testbed.Node, release string, minor int, flags ...string) *testbed.Server {
	socket := filepath.Join(t.TempDir(), "d.sock")
	imageServeRelease(t, socket, 24, minor, release)
	return netOwnServer(n, append(flags, "--docker-endpoint=unix://"+socket)...)
}

// The node's Docker shows that it takes our requests. The names that the older release would give
// the layers are worked out as in its daemon/volumes.go.
func imageVolumesOnOlderDockers(t *testing.T) {
	onDockerNode(t, func(n *testbed.Node) {
		pushed, repository := imagePush(n, testbed.ImageSpec{Scratch: true})
		id := n.Pull(pushed.Ref)
		at := func(path string) *runtimeapi.Mount {
			return &runtimeapi.Mount{Image: imageSpec(id), ContainerPath: path, Readonly: true}
		}
		if n.DockerAPIBefore(48) {
			assertRefusal(t, createError(n.RunPod(), withMounts(at("/data"))), codes.Unimplemented, "Docker 28")
			return
		}
		longest := "/" + strings.Repeat("x", 40)
		try := func(pod *testbed.Pod, layerName func(container string, m mount.Mount) string) {
			c := pod.Start(withMounts(at("/a"), at("/b"), at(longest)))
			assert.Equal(t, strings.Repeat(repository+":latest", 3), c.Sh("cat /a/.pushed-as /b/.pushed-as "+longest+"/.pushed-as"))
			names := map[string]bool{}
			for _, m := range dockerInspected(t, n, c.ID).HostConfig.Mounts {
				if m.Type == mount.TypeImage {
					names[layerName(c.ID, m)] = true
					assert.LessOrEqual(t, len(layerName(c.ID, m)), unix.NAME_MAX)
				}
			}
			assert.Len(t, names, 3)
		}
		try(dockerPosingAs(t, n, "28.5.2", 51).RunPod(), func(container string, m mount.Mount) string { return container + "-" + m.Source })

		pod := dockerPosingAs(t, n, "29.1.3+dfsg1", 52).RunPod()
		try(pod, func(container string, m mount.Mount) string {
			return hex.EncodeToString([]byte(container + ",src=" + m.Source + ",dst=" + m.Target))
		})
		assertRefusal(t, createError(pod, withMounts(at(longest+"x"))), codes.Unimplemented, "Docker 29.1.4")
	})
}
