package contract

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

func containerdMappings() []*runtimeapi.IDMapping {
	return []*runtimeapi.IDMapping{{ContainerId: 0, HostId: 200000, Length: 65536}}
}

func containerdUserNamespace(config *runtimeapi.PodSandboxConfig) {
	config.Linux.SecurityContext.NamespaceOptions.UsernsOptions = &runtimeapi.UserNamespace{
		Mode: runtimeapi.NamespaceMode_POD, Uids: containerdMappings(), Gids: containerdMappings(),
	}
}

func TestContainerdUserNamespaces(t *testing.T) {
	n := testbed.Use(t)
	if testbed.IsDocker() || !testbed.IsLatest() {
		_, err := n.TryRunPod(n.PodConfig(containerdUserNamespace), "")
		assert.Equal(t, codes.Unimplemented, status.Code(err))
		assert.ErrorContains(t, err, "userns_options")
		return
	}
	image := n.Registry.Push("userns:1", testbed.ImageSpec{
		Files:  map[string]testbed.File{"/data/owned": {Content: "x", UID: 33, GID: 34}, "/opt/owned": {Content: "x", UID: 33, GID: 34}},
		Config: testbed.ImageConfig{Volumes: map[string]struct{}{"/data": {}}},
	})
	for name, options := range map[string][]testbed.PodOption{
		"own PID namespaces":   {containerdUserNamespace},
		"shared PID namespace": {containerdUserNamespace, testbed.PodPID(runtimeapi.NamespaceMode_POD)},
		"host network":         {containerdUserNamespace, testbed.HostNetwork},
	} {
		t.Run(name, func(t *testing.T) {
			n := testbed.Use(t)
			dir := t.TempDir()
			pod := n.RunPod(options...)
			container := pod.Start(testbed.Image(image.Ref), testbed.Shell("echo logged >/dev/stdout; sleep 86400"), func(config *runtimeapi.ContainerConfig) {
				config.Mounts = []*runtimeapi.Mount{
					{HostPath: dir, ContainerPath: "/mapped", UidMappings: containerdMappings(), GidMappings: containerdMappings()},
					{
						Image: &runtimeapi.ImageSpec{Image: n.Pull(image.Ref)}, ImageSubPath: "opt", ContainerPath: "/image", Readonly: true,
						UidMappings: containerdMappings(), GidMappings: containerdMappings(),
					},
				}
			})
			container.WaitOutput("logged")
			assert.Equal(t, strings.Fields("0 200000 65536 0 200000 65536"), strings.Fields(container.Sh("cat /proc/1/uid_map /proc/self/gid_map")))
			assert.Equal(t, "33:34\n33:34\n33:34\n", container.Sh("stat -c %u:%g /opt/owned /data/owned /image/owned"))
			assert.Equal(t, "0\n0\n0\n", container.Sh("stat -c %u /etc/hosts /etc/resolv.conf /etc/hostname"))
			container.Sh("touch /new /data/new /dev/shm/new /mapped/new")
			if name != "host network" {
				assert.Equal(t, "0\t65535\n", container.Sh("cat /proc/sys/net/ipv4/ping_group_range"))
			}

			info, err := os.Stat(filepath.Join(dir, "new"))
			require.NoError(t, err)
			owner, ok := info.Sys().(*syscall.Stat_t)
			require.True(t, ok)
			assert.Zero(t, owner.Uid, "an ID-mapped mount keeps the container's IDs on disk")

			const namespace = "readlink /proc/self/ns/user"
			assert.Equal(t, container.Sh(namespace), pod.Start().Sh(namespace), "a pod has one user namespace")
		})
	}
}
