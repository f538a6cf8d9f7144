package convert

import (
	"context"
	"slices"
	"time"

	"github.com/docker/docker/client"
)

// dockerTimeout keeps a frozen Docker from using up the time of the whole plan.
const dockerTimeout = 30 * time.Second

// Docker is what dockerd's own settings did for cri-dockerd's pods.
type Docker struct {
	// SELinux is set if it labels containers, and Proxy if it pulls through one.
	SELinux, Proxy bool
}

// AskDocker asks the Docker at an endpoint.
func AskDocker(ctx context.Context, endpoint string) (*Docker, error) {
	ctx, cancel := context.WithTimeout(ctx, dockerTimeout)
	defer cancel()
	api, err := client.NewClientWithOpts(client.WithHost(endpoint), client.WithAPIVersionNegotiation())
	if err != nil {
		return nil, err
	}
	defer api.Close()
	info, err := api.Info(ctx)
	if err != nil {
		return nil, err
	}
	return &Docker{SELinux: slices.Contains(info.SecurityOptions, "name=selinux"), Proxy: info.HTTPProxy != "" || info.HTTPSProxy != ""}, nil
}
