package contract

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"net/http/httputil"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

func imageFilesystem(t *testing.T, client *testbed.Client) *runtimeapi.FilesystemUsage {
	t.Helper()
	info, err := client.Images.ImageFsInfo(streamContext(t), &runtimeapi.ImageFsInfoRequest{})
	require.NoError(t, err)
	require.Len(t, info.GetImageFilesystems(), 1)
	require.Len(t, info.GetContainerFilesystems(), 1)
	for _, usage := range append(info.GetImageFilesystems(), info.GetContainerFilesystems()...) {
		assert.DirExists(t, usage.GetFsId().GetMountpoint())
		assert.NotNil(t, usage.GetUsedBytes())
		assert.Positive(t, usage.GetTimestamp())
	}
	return info.GetImageFilesystems()[0]
}

func imageDevice(t *testing.T, path string) uint64 {
	var info unix.Stat_t
	require.NoError(t, unix.Stat(path, &info))
	return info.Dev
}

// The daemons and criserver decompress with unpigz if they find it, so a slow one makes a long and silent unpack.
func TestImageOnAnotherDiskWithASlowUnpack(t *testing.T) {
	daemonPath := "TESTBED_PATH_" + strings.ToUpper(testbed.Stack())
	if !testbed.IsDocker() {
		t.Run("by criserver", func(t *testing.T) { imageUnpackSlowly(t, testbed.DaemonConfig{}, "PATH") })
	}
	for store, config := range imageStores() {
		t.Run(store, func(t *testing.T) { imageUnpackSlowly(t, config, daemonPath, "--max-concurrent-unpacks=0") })
	}
}

// imageUnpackSlowly puts a slow unpigz on the path of whichever program is to unpack.
func imageUnpackSlowly(t *testing.T, config testbed.DaemonConfig, pathVariable string, flags ...string) {
	dir := t.TempDir()
	disk := filepath.Join(dir, "disk")
	require.NoError(t, os.Mkdir(disk, 0o700))
	require.NoError(t, unix.Mount("tmpfs", disk, "tmpfs", 0, ""))
	t.Cleanup(func() { assert.NoError(t, unix.Unmount(disk, unix.MNT_DETACH)) })
	script := fmt.Sprintf("#!/bin/sh\nsleep %.0f; touch %s/unpacked; exec gzip -d -c\n", imageStallLimit.Seconds()+1, dir)
	require.NoError(t, os.WriteFile(dir+"/unpigz", []byte(script), 0o755))

	n := testbed.Use(t)
	t.Setenv(pathVariable, dir+":"+os.Getenv("PATH"))
	config.Flags = []string{"--root=" + disk}
	if testbed.IsDocker() {
		n.Containerd.Reconfigure(testbed.DaemonConfig{Flags: []string{"--root=/var/lib/containerd"}})
		config.Flags = []string{"--data-root=" + disk}
	}
	n.Daemon.Reconfigure(config)
	server := netOwnServer(n, append(flags, fmt.Sprint("--image-pull-progress-deadline=", imageStallLimit))...)
	imageListed(t, server.Client, "", "")
	before := imageFilesystem(t, server.Client).GetUsedBytes().GetValue()

	marker := "marker-" + filepath.Base(filepath.Dir(dir))
	pushed, _ := imagePush(n, testbed.ImageSpec{Scratch: true, Files: map[string]testbed.File{marker: {Content: strings.Repeat("x", 1<<20)}}})
	imageMustPull(t, server.Client, pushed.Ref)
	require.FileExists(t, dir+"/unpacked")

	usage := imageFilesystem(t, server.Client)
	assert.GreaterOrEqual(t, usage.GetUsedBytes().GetValue(), before+1<<20)
	require.NotEqual(t, imageDevice(t, disk), imageDevice(t, "/var/lib/containerd"))
	var grown []uint64
	for _, root := range []string{disk, "/var/lib/containerd"} {
		require.NoError(t, filepath.WalkDir(root, func(path string, _ fs.DirEntry, _ error) error {
			if filepath.Base(path) == marker {
				grown = append(grown, imageDevice(t, path))
			}
			return nil
		}))
	}
	assert.Equal(t, []uint64{imageDevice(t, usage.GetFsId().GetMountpoint())}, grown)
}

var imageVersionedPath = regexp.MustCompile(`^/v1\.(\d+)`)

// imageServeDaemon makes the node's daemon appear at socket. Docker appears to speak only API 1.oldest to 1.newest.
func imageServeDaemon(t *testing.T, socket string, oldest, newest int) (stop func()) {
	return imageServeRelease(t, socket, oldest, newest, "")
}

var imageServerVersion = regexp.MustCompile(`"ServerVersion":"[^"]*"`)

// imageServeRelease is imageServeDaemon for a Docker that also gives another version as its own.
func imageServeRelease(t *testing.T, socket string, oldest, newest int, release string) (stop func()) {
	listener, err := new(net.ListenConfig).Listen(t.Context(), "unix", socket)
	require.NoError(t, err)
	// The test's own context ends before its pods are removed.
	ctx, stop := context.WithCancel(context.WithoutCancel(t.Context()))
	t.Cleanup(stop)
	context.AfterFunc(ctx, func() { _ = listener.Close() })
	if !testbed.IsDocker() {
		go imageRelay(ctx, listener, testbed.ContainerdSocket)
		return stop
	}
	proxy := &httputil.ReverseProxy{
		Rewrite: func(request *httputil.ProxyRequest) {
			request.Out.URL.Scheme, request.Out.URL.Host = "http", "daemon"
			request.Out.URL.Path, request.Out.URL.RawPath = imageVersionedPath.ReplaceAllString(request.In.URL.Path, ""), ""
		},
		Transport: &http.Transport{DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", testbed.DockerSocket)
		}},
		ModifyResponse: func(response *http.Response) error {
			response.Header.Set("Api-Version", fmt.Sprint("1.", newest))
			if release == "" || response.Request.URL.Path != "/info" {
				return nil
			}
			defer response.Body.Close()
			info, err := io.ReadAll(response.Body)
			response.Header.Del("Content-Length")
			response.Body = io.NopCloser(bytes.NewReader(imageServerVersion.ReplaceAll(info, fmt.Appendf(nil, `"ServerVersion":%q`, release))))
			return err
		},
		FlushInterval: -1,
	}
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		if match := imageVersionedPath.FindStringSubmatch(request.URL.Path); match != nil {
			if asked, _ := strconv.Atoi(match[1]); asked < oldest || asked > newest {
				http.Error(w, fmt.Sprintf("client version 1.%d is not from 1.%d to 1.%d", asked, oldest, newest), http.StatusBadRequest)
				return
			}
		}
		proxy.ServeHTTP(w, request)
	})}
	go func() { _ = server.Serve(listener) }()
	context.AfterFunc(ctx, func() { _ = server.Close() })
	return stop
}

func imageRelay(ctx context.Context, listener net.Listener, socket string) {
	for {
		client, err := listener.Accept()
		if err != nil {
			return
		}
		context.AfterFunc(ctx, func() { _ = client.Close() })
		if daemon, err := new(net.Dialer).DialContext(ctx, "unix", socket); err == nil {
			go func() { _, _ = io.Copy(daemon, client); _ = daemon.Close() }()
			go func() { _, _ = io.Copy(client, daemon); _ = client.Close() }()
		}
	}
}

func TestImageServiceFollowsADaemonThatComesAndChanges(t *testing.T) {
	t.Parallel()
	n := testbed.Use(t)
	socket := filepath.Join(t.TempDir(), "d.sock")
	server := n.LaunchServer("--"+testbed.Backend()+"-endpoint=unix://"+socket, "--allow-other-cri-pods")
	pushed, _ := imagePush(n, testbed.ImageSpec{Scratch: true})
	for _, versions := range [][2]int{{44, 45}, {24, 41}, {48, 60}} {
		testbed.Eventually(t, "RuntimeReady=false with a reason", func() error {
			response, err := server.Runtime.Status(t.Context(), &runtimeapi.StatusRequest{})
			for _, condition := range response.GetStatus().GetConditions() {
				if condition.GetType() == runtimeapi.RuntimeReady && !condition.GetStatus() && condition.GetMessage() != "" {
					return nil
				}
			}
			return fmt.Errorf("%v (%w)", response, err)
		})
		_, err := server.Images.ListImages(t.Context(), &runtimeapi.ListImagesRequest{})
		assert.Equal(t, codes.Unavailable, status.Code(err), err)
		_, err = server.Images.ImageStatus(t.Context(), &runtimeapi.ImageStatusRequest{Image: imageSpec(pushed.Ref)})
		assert.Equal(t, codes.Unavailable, status.Code(err), err)
		_, err = imagePull(t, server.Client, pushed.Ref, nil)
		assert.Equal(t, codes.Unavailable, status.Code(err), err)
		imageFilesystem(t, server.Client)

		stop := imageServeDaemon(t, socket, versions[0], versions[1])
		server.WaitReady()
		assert.Len(t, imageListed(t, server.Client, "", imageMustPull(t, server.Client, pushed.Ref)), 2)
		stop()
	}
}
