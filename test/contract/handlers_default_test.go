package contract

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

func TestADefaultHandlerThatIsOffRefusesOnlyItsNewPods(t *testing.T) {
	testbed.SameOnEveryStack(t)
	n := testbed.Use(t)
	imageDir := func() string {
		reply, err := n.Images.ImageFsInfo(t.Context(), &runtimeapi.ImageFsInfoRequest{})
		require.NoError(t, err)
		return reply.GetImageFilesystems()[0].GetFsId().GetMountpoint()
	}
	const unnamed = `"": {privileged-without-host-devices: true}`
	n.Server.Reconfigure("--runtime-handlers={" + unnamed + "}")
	pod, formerDir := n.RunPod(), imageDir()

	for _, entry := range []string{"{snapshotter: absent}", "{binary: /usr/local/bin/runsc}"} {
		flags := []string{"--runtime-handlers={" + unnamed + ", broken: " + entry + "}", "--default-runtime-handler=broken"}
		n.Server.Reconfigure(flags...)
		for _, name := range []string{"", "broken"} {
			_, err := n.TryRunPod(n.PodConfig(), name)
			assertRefusal(t, err, codes.InvalidArgument, `default runtime handler "broken" is off`)
		}
		assert.Equal(t, formerDir, imageDir())
		check := runNodeCheck(t, n, flags...)
		assert.False(t, check.podsCanRun)
		assert.Contains(t, check.findings["runtime-handlers/error"], `default runtime handler "broken" is off`)
	}
	_, err := n.TryRunPod(n.PodConfig(), "runc")
	require.NoError(t, err)
	assert.Equal(t, "runs\n", pod.Start().Sh("echo runs"), `the entry "" is still configured`)
	pod.Remove()
}

func TestARefusedReloadLeavesPullsInTheirSnapshotter(t *testing.T) {
	testbed.SameOnEveryStack(t)
	testbed.OnlyOn(t, testbed.Containerd, "Docker has one snapshotter for all handlers")
	n := testbed.Use(t)
	dir := t.TempDir()
	file := imageWriteFile(t, filepath.Join(dir, "handlers.yaml"), "runtime-handlers: {runc: {snapshotter: native}}\n")
	n.Server.Reconfigure("--config-dir="+dir, "--runtime-handlers=")
	require.False(t, imageReload(t, n.Server, file, "runtime-handlers: {runc: {snapshotter: absent}}\n"))

	snapshots := func() string {
		return n.MustRun("ctr", "--namespace=k8s.io", "snapshots", "--snapshotter=native", "ls")
	}
	before := snapshots()
	image := n.Registry.Push("after-a-refused-reload:1", testbed.ImageSpec{Files: map[string]testbed.File{"/reload": {Content: "refused\n"}}})
	_, err := imagePull(t, n.Client, image.Ref, nil)
	require.NoError(t, err)
	assert.Greater(t, len(snapshots()), len(before))
}

func TestContainerdIsOfNoUseWithoutItsSnapshotter(t *testing.T) {
	testbed.SameOnEveryStack(t)
	testbed.OnlyOn(t, testbed.Containerd, "Docker chooses its own storage driver")
	check := runNodeCheck(t, useInParallel(t), "--containerd-snapshotter=absent")
	assert.False(t, check.podsCanRun)
	assert.Contains(t, check.findings["daemon/error"], "choose another snapshotter")
}
