package bench

import (
	"context"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/dockershim"
	"github.com/criserver/criserver/test/testbed"
)

const (
	fewImages, manyImages = 30, 300
	imageRounds           = 3
	// statusCalls is how many calls of each kind a server gets in one turn.
	statusCalls = 60
)

// A benchImage is one that the node has.
type benchImage struct{ tag, digested string }

// imageQuery is one way to ask. id is the server's own ID for the image.
type imageQuery struct {
	name    string
	present bool
	ask     func(image benchImage, id string) string
}

var imageQueries = []imageQuery{
	{"by tag", true, func(image benchImage, _ string) string { return image.tag }},
	{"by digest", true, func(image benchImage, _ string) string { return image.digested }},
	{"by ID", true, func(_ benchImage, id string) string { return id }},
	{"absent tag", false, func(image benchImage, _ string) string { return image.tag + "-absent" }},
	{"absent ID", false, func(benchImage, string) string { return "sha256:" + strings.Repeat("0", 64) }},
}

// BenchmarkImageStatus asks about each image in turn, on a node with few images and then with many.
func BenchmarkImageStatus(b *testing.B) {
	if testbed.IsDocker() {
		require.FileExists(b, os.Getenv("PEER"), "set PEER to the absolute path of a cri-dockerd binary, or BACKEND=containerd")
	}
	n := testbed.Use(b)
	rows := []string{testbed.Backend() + ", " + testbed.Stack() + " stack\tsamples\tcriserver\tp99\tpeer\tp99\tratio"}
	var images []benchImage
	b.Cleanup(func() {
		// Later benchmarks must find the node as it was.
		n.WaitReady()
		for _, image := range images {
			_, err := n.Images.RemoveImage(context.Background(), &runtimeapi.RemoveImageRequest{Image: &runtimeapi.ImageSpec{Image: image.tag}})
			require.NoError(b, err)
		}
	})
	for _, count := range []int{fewImages, manyImages} {
		n.WaitReady()
		for len(images) < count {
			repository := fmt.Sprintf("bench/status-%d", len(images))
			pushed := n.Registry.Push(repository+":1", testbed.ImageSpec{Scratch: true})
			n.Pull(pushed.Ref)
			images = append(images, benchImage{pushed.Ref, testbed.RegistryHost + "/" + repository + "@" + pushed.Digest})
		}
		ourTimes, peerTimes := map[string][]float64{}, map[string][]float64{}
		for range imageRounds {
			require.True(b, b.Run("criserver", func(b *testing.B) { ourImages(b).imageStatuses(images, ourTimes) }))
			require.True(b, b.Run("peer", func(b *testing.B) { peerImages(b).imageStatuses(images, peerTimes) }))
		}
		for _, query := range imageQueries {
			our, their := ourTimes[query.name], peerTimes[query.name]
			rows = append(rows, fmt.Sprintf("%d images: ImageStatus, %s, ms\t%d\t%.2f\t%.2f\t%.2f\t%.2f\t%.3f", count, query.name, len(our),
				median(our), quantile(our, 0.99), median(their), quantile(their, 0.99), median(our)/median(their)))
		}
	}
	printTable(rows)
}

// ourImages and peerImages are contenders that run no pods. Each server is freshly started.
func ourImages(b *testing.B) *driver {
	n := testbed.Use(b)
	n.Server.Restart()
	return &driver{b: b, node: n, client: n.Client}
}

func peerImages(b *testing.B) *driver {
	n := testbed.Use(b)
	n.Server.Stop()
	socket := testbed.ContainerdSocket
	if testbed.IsDocker() {
		socket = dockershim.Socket
		dockershim.StartPeer(n, os.Getenv("PEER"))
	} else {
		n.Containerd.Reconfigure(testbed.DaemonConfig{CRIPlugin: true})
	}
	client := n.Connect(socket)
	client.WaitReady()
	return &driver{b: b, node: n, client: client}
}

// imageStatuses lists first, as kubelet does when it starts, and checks every answer.
func (d *driver) imageStatuses(images []benchImage, times map[string][]float64) {
	list, err := d.client.Images.ListImages(d.b.Context(), &runtimeapi.ListImagesRequest{})
	require.NoError(d.b, err)
	ids := map[string]string{}
	for _, image := range list.GetImages() {
		for _, tag := range image.GetRepoTags() {
			ids[tag] = image.GetId()
		}
	}
	for i := range statusCalls {
		image := images[i*len(images)/statusCalls]
		require.Contains(d.b, ids, image.tag)
		for _, query := range imageQueries {
			request := &runtimeapi.ImageStatusRequest{Image: &runtimeapi.ImageSpec{Image: query.ask(image, ids[image.tag])}}
			var response *runtimeapi.ImageStatusResponse
			times[query.name] = append(times[query.name], d.timed(func() (err error) {
				response, err = d.client.Images.ImageStatus(d.b.Context(), request)
				return err
			}))
			if query.present {
				require.Equal(d.b, ids[image.tag], response.GetImage().GetId(), query.name)
			} else {
				require.Nil(d.b, response.GetImage(), query.name)
			}
		}
	}
}
