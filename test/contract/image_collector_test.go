package contract

import (
	"crypto/rand"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

func TestImagePinnedByLabel(t *testing.T) {
	n := useInParallel(t)
	const label = "io.cri-containerd.pinned"
	pushed, repository := imagePush(n, testbed.ImageSpec{Scratch: true, Config: testbed.ImageConfig{Labels: map[string]string{label: "pinned"}}})
	id := imageMustPull(t, n.Client, pushed.Ref)
	second := n.Registry.Tag(pushed, repository+":second")
	imageMustPull(t, n.Client, second)
	expect := func(want bool, why string) {
		t.Helper()
		for _, image := range append(imageListed(t, n.Client, "", id), imageStatus(t, n.Client, pushed.Ref), imageStatus(t, n.Client, id)) {
			assert.Equal(t, want, image.GetPinned(), why)
		}
	}
	expect(false, "an image cannot pin itself")

	setLabel := func(value string) testbed.Result {
		return n.Run("ctr", "--address", testbed.ContainerdSocket, "--namespace", testbed.ContainerdNamespace(), "images", "label", second, label+"="+value)
	}
	if testbed.IsDocker() && !testbed.IsLatest() {
		assert.Contains(t, setLabel("pinned").Stderr, "not found", "the classic store has no record to label")
		return
	}
	require.Zero(t, setLabel("pinned").ExitCode)
	expect(true, "one of its names has the label")
	imageMustPull(t, n.Client, second)
	imageMustPull(t, n.Client, pushed.Ref)
	expect(true, "it was pulled again")
	require.Zero(t, setLabel("no").ExitCode)
	expect(false, "the label has another value")
}

func imageUsedOutsideKubernetes(t *testing.T) {
	n := testbed.Use(t)
	pushed, repository := imagePush(n, testbed.ImageSpec{})
	id := imageMustPull(t, n.Client, pushed.Ref)
	imageMustPull(t, n.Client, n.Registry.Tag(pushed, repository+":second"))
	before, name := imageStatus(t, n.Client, id), "outside-"+rand.Text()
	refused := func() {
		t.Helper()
		_, err := n.Images.RemoveImage(t.Context(), &runtimeapi.RemoveImageRequest{Image: imageSpec(id)})
		assertRefusal(t, err, codes.FailedPrecondition, name)
		assertSameMessage(t, before, imageStatus(t, n.Client, id))
	}
	if testbed.IsDocker() {
		t.Cleanup(func() { n.Run("docker", "rm", "--force", name) })
		n.Docker("run", "--detach", "--network=none", "--name", name, pushed.Ref, "sleep", "86400")
		refused()
		n.Docker("kill", name)
		n.Docker("wait", name)
		refused()
		n.Docker("rm", name)
	} else {
		n.Ctr("containers", "create", pushed.Ref, name)
		refused()
		n.Ctr("containers", "delete", name)
	}
	imageRemove(t, n.Client, id)
	assert.Nil(t, imageStatus(t, n.Client, id))
}
