package contract

import (
	"crypto/rand"
	"errors"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

var imageCases = map[string]func(*testing.T){
	"one ID everywhere":       imageOneIDEverywhere,
	"by digest":               imageByDigest,
	"several digests":         imageWithSeveralDigests,
	"a tag that moves":        imageTagThatMoves,
	"added by another tool":   imageAddedByAnotherTool,
	"removed while in use":    imageRemovedWhileInUse,
	"used by a stranger":      imageUsedOutsideKubernetes,
	"volumes on old Dockers":  imageVolumesOnOlderDockers,
	"bad requests":            imageBadRequests,
	"every form of login":     imageEveryFormOfLogin,
	"refused by the registry": imageRefusedByTheRegistry,
	"pause behind a login":    imagePauseBehindALogin,
	"shared and cancelled":    imageSharedAndCancelled,
	"slow and stalled pulls":  imageSlowAndStalled,
	"a frozen server":         imagePullOutlastsAFrozenServer,
}

// imageStores lists the daemon's configurations. Only the latest Docker has two stores.
func imageStores() map[string]testbed.DaemonConfig {
	stores := map[string]testbed.DaemonConfig{"default store": {}}
	if testbed.IsDocker() && testbed.IsLatest() {
		stores["classic store"] = testbed.DaemonConfig{ClassicImageStore: true}
	}
	return stores
}

func TestImages(t *testing.T) {
	for store, config := range imageStores() {
		t.Run(store, func(t *testing.T) {
			if config.ClassicImageStore {
				testbed.Use(t).Daemon.Reconfigure(config)
			}
			netWithOwnServers(t, imageCases)
		})
	}
}

// imagePush pushes an image that no daemon has seen, and returns its repository too.
func imagePush(n *testbed.Node, spec testbed.ImageSpec) (image testbed.PushedImage, repository string) {
	repository = "contract/" + strings.ToLower(rand.Text())
	return n.Registry.Push(repository+":latest", spec), repository
}

func imageSpec(ref string) *runtimeapi.ImageSpec { return &runtimeapi.ImageSpec{Image: ref} }

func imagePull(t *testing.T, client *testbed.Client, ref string, auth *runtimeapi.AuthConfig) (string, error) {
	response, err := client.Images.PullImage(streamContext(t), &runtimeapi.PullImageRequest{Image: imageSpec(ref), Auth: auth})
	return response.GetImageRef(), err
}

func imageMustPull(t *testing.T, client *testbed.Client, ref string) string {
	t.Helper()
	id, err := imagePull(t, client, ref, nil)
	require.NoError(t, err)
	return id
}

func imageStatus(t *testing.T, client *testbed.Client, ref string) *runtimeapi.Image {
	t.Helper()
	response, err := client.Images.ImageStatus(t.Context(), &runtimeapi.ImageStatusRequest{Image: imageSpec(ref)})
	require.NoError(t, err, ref)
	return response.GetImage()
}

func imageRemove(t *testing.T, client *testbed.Client, ref string) {
	t.Helper()
	_, err := client.Images.RemoveImage(t.Context(), &runtimeapi.RemoveImageRequest{Image: imageSpec(ref)})
	require.NoError(t, err, ref)
}

// imageListed returns what ListImages and then StreamImages hold with this ID.
func imageListed(t *testing.T, client *testbed.Client, filter, id string) []*runtimeapi.Image {
	t.Helper()
	list, err := client.Images.ListImages(t.Context(), &runtimeapi.ListImagesRequest{Filter: &runtimeapi.ImageFilter{Image: imageSpec(filter)}})
	require.NoError(t, err)
	images := list.GetImages()
	stream, err := client.Images.StreamImages(t.Context(), &runtimeapi.StreamImagesRequest{Filter: &runtimeapi.ImageFilter{Image: imageSpec(filter)}})
	for err == nil {
		var batch *runtimeapi.StreamImagesResponse
		batch, err = stream.Recv()
		images = append(images, batch.GetImages()...)
	}
	require.True(t, errors.Is(err, io.EOF), err)
	for _, image := range images {
		assert.NotEmpty(t, image.GetId())
		assert.NotZero(t, image.GetSize(), image.GetId())
		assert.True(t, filter == "" || image.GetId() == id, "the filter %s let %s through", filter, image.GetId())
	}
	return slices.DeleteFunc(images, func(image *runtimeapi.Image) bool { return image.GetId() != id })
}

func imageOneIDEverywhere(t *testing.T) {
	n := testbed.Use(t)
	pushed, repository := imagePush(n, testbed.ImageSpec{Config: testbed.ImageConfig{User: "1002:1003", Labels: map[string]string{"team": "blue"}}})
	second := n.Registry.Tag(pushed, repository+":second")
	id := imageMustPull(t, n.Client, repository)
	assert.Equal(t, id, imageMustPull(t, n.Client, pushed.Ref))
	assert.Equal(t, id, imageMustPull(t, n.Client, second))

	hub, own := "docker.io/"+repository, testbed.RegistryHost+"/"+repository
	digits := strings.TrimPrefix(id, "sha256:")
	seen := slices.Concat(imageListed(t, n.Client, "", id), imageListed(t, n.Client, second, id))
	require.Len(t, seen, 4)
	for _, spelling := range []string{repository, hub + ":latest", own, second, own + "@" + pushed.Digest, id, digits, digits[:13]} {
		seen = append(seen, imageStatus(t, n.Client, spelling))
	}
	for i, image := range seen {
		require.Equal(t, id, image.GetId(), i)
		assert.Equal(t, []string{hub + ":latest", pushed.Ref, second}, image.GetRepoTags(), i)
		assert.Equal(t, []string{hub + "@" + pushed.Digest, own + "@" + pushed.Digest}, image.GetRepoDigests(), i)
		assert.Equal(t, seen[0].GetSize(), image.GetSize(), i)
		assert.EqualValues(t, 1002, image.GetUid().GetValue(), i)
		assert.False(t, image.GetPinned(), i)
	}
	assert.Equal(t, "blue", n.Crictl("inspecti", "--output=go-template", "--template={{.info.imageSpec.config.Labels.team}}", second))

	pod := n.RunPod()
	container := pod.Create(testbed.Image(id)).Status()
	assert.Equal(t, id, container.GetImageId())
	assert.Contains(t, seen[0].GetRepoDigests(), container.GetImageRef())
	pod.Remove()

	for range 2 {
		imageRemove(t, n.Client, second)
	}
	for _, spelling := range []string{repository, pushed.Ref, own + "@" + pushed.Digest, id} {
		assert.Nil(t, imageStatus(t, n.Client, spelling), spelling)
	}
	assert.Empty(t, imageListed(t, n.Client, "", id))
	assert.Empty(t, imageListed(t, n.Client, second, id))
}

func imageByDigest(t *testing.T) {
	n := testbed.Use(t)
	pushed, repository := imagePush(n, testbed.ImageSpec{})
	pinned := testbed.RegistryHost + "/" + repository + "@" + pushed.Digest
	withTag := strings.Replace(pinned, "@", ":no-such-tag@", 1)
	id := imageMustPull(t, n.Client, withTag)
	image := imageStatus(t, n.Client, pinned)
	require.Equal(t, id, image.GetId())
	assert.Empty(t, image.GetRepoTags())
	assert.Equal(t, []string{pinned}, image.GetRepoDigests())
	assert.Len(t, imageListed(t, n.Client, "", id), 2)
	assert.Nil(t, imageStatus(t, n.Client, pushed.Ref))
	assert.Nil(t, imageStatus(t, n.Client, testbed.RegistryHost+"/another@"+pushed.Digest), "another repository's name")

	pod := n.RunPod()
	assert.Equal(t, repository+":latest", pod.RunToExit(testbed.Image(withTag), testbed.Command("cat", "/.pushed-as")).Stdout)
	pod.Remove()
	imageRemove(t, n.Client, pinned)
	assert.Nil(t, imageStatus(t, n.Client, id))
}

func imageTagThatMoves(t *testing.T) {
	n := testbed.Use(t)
	pushed, repository := imagePush(n, testbed.ImageSpec{Scratch: true})
	before := imageMustPull(t, n.Client, pushed.Ref)
	n.Registry.Push(repository+":latest", testbed.ImageSpec{Scratch: true, Files: map[string]testbed.File{"/new": {}}})
	after := imageMustPull(t, n.Client, pushed.Ref)
	require.NotEqual(t, before, after)
	assert.Equal(t, after, imageStatus(t, n.Client, pushed.Ref).GetId())
	assert.Empty(t, imageStatus(t, n.Client, before).GetRepoTags())

	imageRemove(t, n.Client, before)
	assert.Empty(t, imageListed(t, n.Client, "", before))
	assert.Len(t, imageListed(t, n.Client, "", after), 2)
}

func imageAddedByAnotherTool(t *testing.T) {
	n := testbed.Use(t)
	pushed, repository := imagePush(n, testbed.ImageSpec{})
	// The registry has no such name, so nothing can be pulled in its place.
	local, dir := "docker.io/"+repository+"-local:1", t.TempDir()
	tag, err := name.NewTag(local)
	require.NoError(t, err)
	require.NoError(t, tarball.WriteToFile(dir+"/image.tar", tag, pushed.Image))
	pod := n.RunPod()
	require.Nil(t, imageStatus(t, n.Client, local))
	use := func(ref, file, want string) {
		t.Helper()
		image := imageStatus(t, n.Client, ref)
		require.NotNil(t, image, ref)
		assert.Len(t, imageListed(t, n.Client, "", image.GetId()), 2)
		assert.Equal(t, want, pod.RunToExit(testbed.Image(ref), testbed.Command("cat", file)).Stdout)
	}
	if !testbed.IsDocker() {
		n.Ctr("images", "import", "--no-unpack", dir+"/image.tar")
		use(repository+"-local:1", "/.pushed-as", repository+":latest")
		n.Ctr("images", "remove", local)
		assert.Nil(t, imageStatus(t, n.Client, local))
		return
	}
	n.Docker("load", "--input", dir+"/image.tar")
	use(repository+"-local:1", "/.pushed-as", repository+":latest")
	build := filepath.Join(dir, "build")
	require.NoError(t, os.Mkdir(build, 0o755))
	require.NoError(t, os.WriteFile(build+"/Dockerfile", []byte("FROM "+local+"\nCOPY built /built\n"), 0o644))
	for _, version := range []string{"one", "two"} {
		require.NoError(t, os.WriteFile(build+"/built", []byte(version), 0o644))
		n.Docker("build", "--tag", repository+"-built", build)
		use(repository+"-built", "/built", version)
	}
}

func imageRemovedWhileInUse(t *testing.T) {
	n := testbed.Use(t)
	pushed, repository := imagePush(n, testbed.ImageSpec{})
	container := n.RunPod().Start(testbed.Image(pushed.Ref))
	before := container.Status()
	imageRemove(t, n.Client, pushed.Ref)
	assert.Nil(t, imageStatus(t, n.Client, pushed.Ref))
	assert.Equal(t, repository+":latest", container.Sh("cat /.pushed-as"))
	assert.Equal(t, before.GetImageRef(), container.Status().GetImageRef())
	assert.Equal(t, before.GetImageId(), imageMustPull(t, n.Client, pushed.Ref))
}

func imageBadRequests(t *testing.T) {
	n := testbed.Use(t)
	for ref, want := range map[string]codes.Code{"": codes.InvalidArgument, "No Such Form": codes.InvalidArgument, testbed.RegistryHost + "/absent:1": codes.NotFound} {
		_, err := imagePull(t, n.Client, ref, nil)
		assert.Equal(t, want, status.Code(err), err)
		assert.ErrorContains(t, err, ref)
	}
	pushed, _ := imagePush(n, testbed.ImageSpec{Scratch: true})
	for handler, want := range map[string]codes.Code{"no-such-handler": codes.InvalidArgument, testbed.CrunHandler: codes.OK} {
		_, err := n.Images.PullImage(t.Context(), &runtimeapi.PullImageRequest{Image: &runtimeapi.ImageSpec{Image: pushed.Ref, RuntimeHandler: handler}})
		assert.Equal(t, want, status.Code(err), err)
	}
}
