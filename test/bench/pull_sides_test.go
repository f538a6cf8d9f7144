package bench

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"os"
	"strings"
	"testing"

	dockerimage "github.com/docker/docker/api/types/image"
	"github.com/docker/docker/client"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

const (
	// tunedRangeSize is the concurrent_layer_fetch_buffer below.
	tunedRangeSize = 8 << 20
	tunedTransfer  = `[plugins."io.containerd.transfer.v1.local"]
max_concurrent_downloads = 8
concurrent_layer_fetch_buffer = 8388608
max_concurrent_unpacks = 4
`
)

// A side is one of the ways to pull that are compared.
type side struct {
	name  string
	start func(*testing.B, daemons) *driver
	// pull returns the reference by which a container names the image.
	pull func(*driver, context.Context, string) (string, error)
}

const (
	ourSide   = "criserver"
	tunedSide = "tuned"
)

// sides has criserver first, and then the peer against which the targets are set.
func sides() []side {
	criserver := side{ourSide, oursWithPullFlags, (*driver).pull}
	if testbed.IsDocker() {
		// On dockerd's own side, cri-dockerd only runs the containers.
		return []side{criserver, {"cri-dockerd", peerOn, (*driver).pull}, {"dockerd", peerOn, (*driver).pullThroughDocker}}
	}
	return []side{criserver, {"plugin", peerOn, (*driver).pull}, {tunedSide, tunedPlugin, (*driver).pull}}
}

func oursWithPullFlags(b *testing.B, config daemons) *driver {
	return oursOn(b, config, strings.Fields(os.Getenv("PULL_FLAGS"))...)
}

func tunedPlugin(b *testing.B, config daemons) *driver {
	config.containerd.Tables = tunedTransfer
	return peerOn(b, config)
}

func (d *driver) pull(ctx context.Context, ref string) (string, error) {
	pulled, err := d.client.Images.PullImage(ctx, &runtimeapi.PullImageRequest{Image: &runtimeapi.ImageSpec{Image: ref, UserSpecifiedImage: ref}})
	return pulled.GetImageRef(), err
}

func (*driver) pullThroughDocker(ctx context.Context, ref string) (string, error) {
	docker, err := client.NewClientWithOpts(client.WithHost("unix://"+testbed.DockerSocket), client.WithAPIVersionNegotiation())
	if err != nil {
		return "", err
	}
	defer docker.Close()
	progress, err := docker.ImagePull(ctx, ref, dockerimage.PullOptions{})
	if err != nil {
		return "", err
	}
	defer progress.Close()
	// The pull is over when its stream of messages ends. A failure is one of them.
	for messages := json.NewDecoder(progress); ; {
		var message struct{ ErrorDetail struct{ Message string } }
		switch err := messages.Decode(&message); {
		case errors.Is(err, io.EOF):
			return ref, nil
		case err != nil:
			return "", err
		case message.ErrorDetail.Message != "":
			return "", errors.New(message.ErrorDetail.Message)
		}
	}
}
