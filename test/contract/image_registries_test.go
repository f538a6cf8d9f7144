package contract

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

func imageWriteFile(t *testing.T, path, text string) string {
	t.Helper()
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

// imageReload rewrites the server's file, and reports whether the server took it.
func imageReload(t *testing.T, server *testbed.Server, file, text string) bool {
	t.Helper()
	imageWriteFile(t, file, text)
	taken, _ := reloadServer(t, server)
	return taken
}

func imageRefusedByTheRegistry(t *testing.T) {
	n := testbed.Use(t)
	for status, code := range map[int]codes.Code{http.StatusForbidden: codes.PermissionDenied, http.StatusTooManyRequests: codes.ResourceExhausted} {
		registry := n.Registry.Mirror(func(w http.ResponseWriter, r *http.Request) bool {
			return r.URL.Path == "/v2/" || testbed.Answers(status)(w, r)
		})
		_, err := imagePull(t, n.Client, registry.Host+"/app:1", nil)
		assertRefusal(t, err, code, registry.Host)
	}
}

func TestRegistrySettingsApplyOnReload(t *testing.T) {
	testbed.SameOnEveryStack(t)
	n := testbed.Use(t)
	dir := t.TempDir()
	file := imageWriteFile(t, dir+"/config.yaml", "")
	n.Server.Reconfigure("--config=" + file)
	pull := func(ref string, auth *runtimeapi.AuthConfig) error {
		_, err := imagePull(t, n.Client, ref, auth)
		return err
	}
	private := func() string { return imageOfSize(n, 10).On(testbed.BasicAuthHost) }
	byName, byPrefix, other := imageOfSize(n, 10).Ref, imageOfSize(n, 10).Ref, imageOfSize(n, 10).Ref
	pinned := func() (refs []string) {
		for _, ref := range []string{byName, byPrefix, other} {
			if imageListed(t, n.Client, "", n.Pull(ref))[0].GetPinned() {
				assert.True(t, imageStatus(t, n.Client, ref).GetPinned())
				refs = append(refs, ref)
			}
		}
		return refs
	}
	assertRefusal(t, pull(private(), nil), codes.Unauthenticated, "no login for "+testbed.BasicAuthHost)
	assert.Empty(t, pinned())

	mirror := n.Registry.Mirror(testbed.WantsLogin)
	logins := imageWriteFile(t, dir+"/logins.json", fmt.Sprintf(`{"auths": {%q: {"auth": %q}, %q: {"auth": %[2]q}}}`, testbed.BasicAuthHost, imageLogin, mirror.Host))
	imageWriteFile(t, filepath.Join(dir, "hosts", testbed.PrivateCAHost, "hosts.toml"), fmt.Sprintf("[host.%q]\n", mirror.URL))
	require.True(t, imageReload(t, n.Server, file, fmt.Sprintf("global-credentials-file: %s\ncontainerd-hosts-dir: [%s/hosts]\npinned-images: [%q, %q]\n",
		logins, dir, strings.TrimSuffix(byName, ":latest"), strings.TrimSuffix(byPrefix, ":latest")+"*")))
	assert.NoError(t, pull(private(), nil))
	assertRefusal(t, pull(private(), &runtimeapi.AuthConfig{Username: "another", Password: "not-the-password"}), codes.Unauthenticated, "the request's login")
	assert.Equal(t, []string{byName, byPrefix}, pinned())
	if mirrored := pull(imageOfSize(n, 10).On(testbed.PrivateCAHost), nil); testbed.IsDocker() {
		assert.ErrorContains(t, mirrored, "certificate")
		assert.Contains(t, n.Server.Log(), "containerd-hosts-dir has no effect on the docker backend")
	} else {
		assert.NoError(t, mirrored, "the mirror gets the login for its own host")
	}
	assert.Contains(t, runNodeCheck(t, n, "--config="+file).findings["pinned-images/ok"], byName+" is present")

	broken := imageWriteFile(t, dir+"/broken.json", "{\n\"auths\": hunter2\n}\n")
	require.False(t, imageReload(t, n.Server, file, "global-credentials-file: "+broken))
	assert.Contains(t, n.Server.Log(), broken+":2")
	assert.Contains(t, runNodeCheck(t, n, "--config="+file).findings["logins/error"], broken+":2")
	assert.NoError(t, pull(private(), nil))
	assert.Equal(t, []string{byName, byPrefix}, pinned())

	require.True(t, imageReload(t, n.Server, file, "global-credentials-file: "+logins))
	imageWriteFile(t, logins, "{")
	assert.True(t, imageReload(t, n.Server, file, "log-level: debug\nglobal-credentials-file: "+logins), "a file that is in use already holds up no other change")

	require.True(t, imageReload(t, n.Server, file, ""))
	assertRefusal(t, pull(private(), nil), codes.Unauthenticated)
	assert.Empty(t, pinned())
	for _, secret := range []string{"hunter2", testbed.Password, imageLogin} {
		assert.NotContains(t, n.Server.Log(), secret)
	}
}

// The two stores differ in what docs/images.md says of them: who gets a login, and whether compressed layers stay.
func TestDockerMirrorsAndLayers(t *testing.T) {
	testbed.OnlyOn(t, testbed.Docker, "on containerd, criserver does the download")
	for store, config := range imageStores() {
		t.Run(store, func(t *testing.T) {
			n := testbed.Use(t)
			classic := config.ClassicImageStore || !testbed.IsLatest()
			mirror := n.Registry.Mirror(testbed.WantsLogin)
			config.Settings = map[string]json.RawMessage{"registry-mirrors": fmt.Appendf(nil, "[%q]", mirror.URL)}
			n.Daemon.Reconfigure(config)
			image := imageOfSize(n, 10)
			_, err := imagePull(t, n.Client, image.On("docker.io"), &runtimeapi.AuthConfig{Auth: imageLogin})
			require.NoError(t, err)
			assert.Positive(t, mirror.Requests.Load())
			assert.Equal(t, classic, mirror.Logins.Load() > 0, "only the classic store gives a mirror the login")
			assert.Equal(t, !classic, strings.Contains(n.MustRun("ctr", "--namespace=moby", "content", "ls", "--quiet"), image.Layer))
		})
	}
}

func TestContainerdDiscardsUnpackedLayers(t *testing.T) {
	testbed.OnlyOn(t, testbed.Containerd, "Docker's image store decides")
	n := testbed.Use(t)
	const namespace = "discarding"
	file := filepath.Join(t.TempDir(), "config.yaml")
	flags := []string{"--config=" + imageWriteFile(t, file, ""), "--containerd-namespace=" + namespace}
	server := netOwnServer(n, flags...)
	has := func(layer string) bool {
		return strings.Contains(n.MustRun("ctr", "--namespace="+namespace, "content", "ls", "--quiet"), layer)
	}
	// collect has containerd's collector run, which a removal waits for.
	collect := func() { imageRemove(t, server.Client, imageMustPull(t, server.Client, imageOfSize(n, 10).Ref)) }
	kept := imageOfSize(n, 10)
	imageMustPull(t, server.Client, kept.Ref)

	require.True(t, imageReload(t, server, file, "discard-unpacked-layers: true"))
	const size = 1 << 16
	image, _ := imagePush(n, testbed.ImageSpec{
		Files:  map[string]testbed.File{"/data/file": {Content: "kept\n"}, "/large": {Content: strings.Repeat("x", size)}},
		Config: testbed.ImageConfig{Volumes: map[string]struct{}{"/data": {}}, User: "www-data"},
	})
	id := imageMustPull(t, server.Client, image.Ref)
	testbed.Eventually(t, "the layer to go", func() error {
		if has(image.Layer) {
			return errors.New("containerd has it")
		}
		return nil
	})
	assert.True(t, has(kept.Layer), "it was pulled before")
	assert.Equal(t, id, imageMustPull(t, server.Client, image.Ref))
	assert.Equal(t, 1, n.Registry.Downloads(image.Layer), "an unpacked layer is not fetched again")

	// A new server has read nothing while the layers were there.
	server.Restart()
	assert.Greater(t, imageStatus(t, server.Client, image.Ref).GetSize(), uint64(size))
	volume := &runtimeapi.Mount{Image: imageSpec(id), ContainerPath: "/image", ImageSubPath: "data", Readonly: true}
	pods := []*testbed.Pod{server.RunPod()}
	if testbed.IsLatest() {
		pods = append(pods, server.RunPod(containerdUserNamespace))
	}
	for _, pod := range pods {
		assert.Equal(t, "kept\nkept\n", pod.Start(testbed.Image(image.Ref), withMounts(volume)).Sh("cat /data/file /image/file"))
		pod.Remove()
	}

	imageWriteFile(t, filepath.Dir(file)+"/config.d/copying.yaml", "runtime-handlers:\n  copying: {snapshotter: native}\n")
	server.Restart()
	pod, err := server.TryRunPod(server.PodConfig(), "copying")
	require.NoError(t, err)
	assertRefusal(t, createError(pod, testbed.Image(image.Ref)), codes.FailedPrecondition, "discard-unpacked-layers", "pull the image again")
	imageMustPull(t, server.Client, image.Ref)
	collect()
	assert.Equal(t, "kept\n", pod.Start(testbed.Image(image.Ref)).Sh("cat /data/file"))
}
