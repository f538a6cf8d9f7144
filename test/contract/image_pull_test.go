package contract

import (
	"context"
	"crypto/rand"
	"encoding/base64"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

// imageStallLimit is far above any pause that load alone causes in a download.
const imageStallLimit = 5 * time.Second

var imageLogin = base64.StdEncoding.EncodeToString([]byte(testbed.Username + ":" + testbed.Password))

func imageOfSize(n *testbed.Node, size int) testbed.PushedImage {
	content := make([]byte, size)
	_, _ = rand.Read(content)
	pushed, _ := imagePush(n, testbed.ImageSpec{Scratch: true, Files: map[string]testbed.File{"/data": {Content: string(content)}}})
	return pushed
}

func imageWaitDownloads(t *testing.T, n *testbed.Node, layer string, want int) {
	t.Helper()
	testbed.Eventually(t, fmt.Sprint(want, " active downloads"), func() error {
		if active := n.Registry.ActiveDownloads(layer); active != want {
			return fmt.Errorf("there are %d", active)
		}
		return nil
	})
}

func imageEveryFormOfLogin(t *testing.T) {
	n := testbed.Use(t)
	const basic, bearer, wrong = testbed.BasicAuthHost, testbed.BearerAuthHost, "not-the-password"
	server := netOwnServer(n, "--log-level=trace")
	refused := func(err error) {
		t.Helper()
		want := codes.Unauthenticated
		if testbed.IsDocker() && !testbed.IsLatest() && strings.Contains(fmt.Sprint(err), "http://"+basic) {
			// Docker 20.10 goes on to plain HTTP for a registry on loopback, and reports only that failure.
			want = codes.Unknown
		}
		assert.Equal(t, want, status.Code(err), err)
	}
	var said string
	for _, c := range []struct {
		host string
		auth *runtimeapi.AuthConfig
		ok   bool
	}{
		{basic, &runtimeapi.AuthConfig{Username: testbed.Username, Password: testbed.Password}, true},
		{bearer, &runtimeapi.AuthConfig{Username: testbed.Username, Password: testbed.Password}, true},
		{basic, &runtimeapi.AuthConfig{Auth: imageLogin, ServerAddress: "https://" + basic + "/v2/"}, true},
		{bearer, &runtimeapi.AuthConfig{IdentityToken: testbed.IdentityToken}, true},
		{bearer, &runtimeapi.AuthConfig{Auth: base64.StdEncoding.EncodeToString([]byte("00000000:")), IdentityToken: testbed.IdentityToken}, true},
		{bearer, &runtimeapi.AuthConfig{RegistryToken: testbed.RegistryToken, ServerAddress: bearer}, true},
		{basic, &runtimeapi.AuthConfig{Auth: imageLogin, ServerAddress: bearer}, false},
		{basic, &runtimeapi.AuthConfig{Username: testbed.Username, Password: wrong}, false},
		{bearer, &runtimeapi.AuthConfig{Username: testbed.Username, Password: wrong}, false},
	} {
		ref := imageOfSize(n, 10).On(c.host)
		_, err := imagePull(t, server.Client, ref, c.auth)
		if assert.Equal(t, c.ok, err == nil, "%s with %v: %v", c.host, c.auth, err) && !c.ok {
			refused(err)
		}
		said += fmt.Sprintln(err)
		_, err = imagePull(t, server.Client, ref, nil)
		assert.ErrorContains(t, err, ref, "no login carries over to the next caller")
		refused(err)
	}
	said += server.Log()
	require.Contains(t, said, "PullImage", "the log is verbose")
	for _, secret := range []string{testbed.Password, wrong, imageLogin, testbed.IdentityToken, testbed.RegistryToken} {
		assert.NotContains(t, said, secret)
	}
}

func imagePauseBehindALogin(t *testing.T) {
	n := testbed.Use(t)
	pushed, _ := imagePush(n, testbed.ImageSpec{Config: testbed.ImageConfig{Entrypoint: []string{"sleep", "86400"}}})
	pause := pushed.On(testbed.BasicAuthHost)
	server := netOwnServer(n, "--pause=always", "--pod-infra-container-image="+pause)
	_, err := server.TryRunPod(server.PodConfig(), "")
	require.ErrorContains(t, err, pause)
	require.ErrorContains(t, err, "--image-credentials-file")

	file := filepath.Join(t.TempDir(), "config.json")
	require.NoError(t, os.WriteFile(file, fmt.Appendf(nil, `{"auths": {%q: {"auth": %q}}}`, testbed.BasicAuthHost, imageLogin), 0o600))
	server = netOwnServer(n, "--pause=always", "--pod-infra-container-image="+pause, "--image-credentials-file="+file)
	for range 2 {
		server.RunPod().Remove()
		assert.True(t, imageStatus(t, server.Client, pause).GetPinned())
		imageRemove(t, server.Client, pause)
		require.Nil(t, imageStatus(t, server.Client, pause))
	}
}

func imageSharedAndCancelled(t *testing.T) {
	n := testbed.Use(t)
	pull := func(ctx context.Context, ref string) <-chan error {
		result := make(chan error, 1)
		go func() {
			_, err := n.Images.PullImage(ctx, &runtimeapi.PullImageRequest{Image: imageSpec(ref)})
			result <- err
		}()
		return result
	}
	shared := imageOfSize(n, 1<<20)
	release := n.Registry.Stall(shared.Layer)
	results := []<-chan error{pull(streamContext(t), shared.Ref), pull(streamContext(t), shared.Ref), pull(streamContext(t), shared.Ref)}
	imageWaitDownloads(t, n, shared.Layer, 1)
	leaving, leave := context.WithTimeout(t.Context(), 500*time.Millisecond)
	defer leave()
	require.Equal(t, codes.DeadlineExceeded, status.Code(<-pull(leaving, shared.Ref)))
	release()
	for _, result := range results {
		require.NoError(t, <-result)
	}
	assert.Equal(t, 1, n.Registry.Downloads(shared.Layer))

	abandoned := imageOfSize(n, 1<<20)
	// At this rate the download would outlast every wait. Docker 20.10 notices a cancellation only when bytes arrive.
	n.Registry.Slow(abandoned.Layer, 2<<10)
	leaving, leave = context.WithCancel(t.Context())
	result := pull(leaving, abandoned.Ref)
	imageWaitDownloads(t, n, abandoned.Layer, 1)
	leave()
	require.Equal(t, codes.Canceled, status.Code(<-result))
	imageWaitDownloads(t, n, abandoned.Layer, 0)
	assert.Nil(t, imageStatus(t, n.Client, abandoned.Ref))
	n.Registry.Slow(abandoned.Layer, 0)
	imageMustPull(t, n.Client, abandoned.Ref)
}

func imageSlowAndStalled(t *testing.T) {
	n := testbed.Use(t)
	const size = 8 << 20
	server := netOwnServer(n, fmt.Sprint("--image-pull-progress-deadline=", imageStallLimit))
	slow, stalled := imageOfSize(n, size), imageOfSize(n, size)
	n.Registry.Slow(slow.Layer, int(size/(1.6*imageStallLimit.Seconds())))
	release := n.Registry.Stall(stalled.Layer)
	arrived := make(chan error, 1)
	go func() {
		_, err := imagePull(t, server.Client, slow.Ref, nil)
		arrived <- err
	}()
	_, err := imagePull(t, server.Client, stalled.Ref, nil)
	assert.Equal(t, codes.DeadlineExceeded, status.Code(err), err)
	assert.ErrorContains(t, err, "stalled")
	release()
	imageMustPull(t, server.Client, stalled.Ref)
	require.NoError(t, <-arrived)
}
