package main

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"slices"
	"time"

	"github.com/criserver/criserver/internal/config"
	"github.com/criserver/criserver/internal/host"
	"github.com/criserver/criserver/runtime/containerd"
)

// otherDaemonLimit keeps a daemon that we do not need from holding up our start. The kernel is asked instead.
const otherDaemonLimit = 3 * time.Second

// otherDaemon returns a function that names the pod containers on the daemon which is not the backend's.
// Containers outlive their daemon, so where that does not answer, it looks for their shims.
func otherDaemon(settings *config.Config, dirs directories) func(context.Context) ([]string, error) {
	ask, namespace := podsOnContainerd, "k8s.io"
	if settings.Backend == config.Containerd {
		ask, namespace = podsOnDocker, "moby"
	}
	return func(ctx context.Context) ([]string, error) {
		ctx, cancel := context.WithTimeout(ctx, otherDaemonLimit)
		defer cancel()
		if names, err := ask(ctx, settings, dirs); err == nil {
			return names, nil
		}
		return host.PodProcesses(namespace)
	}
}

func podsOnDocker(ctx context.Context, settings *config.Config, dirs directories) ([]string, error) {
	if neverRan(config.SocketPath(settings.DockerEndpoint), "/run/docker") {
		return nil, nil
	}
	// systemd would start a stopped Docker for any request to its socket.
	if pids, err := host.Daemons("dockerd"); len(pids) == 0 {
		return nil, errors.Join(errors.New("dockerd is not running"), err)
	}
	return newCRIDockerd(settings, dirs, nil).Running(ctx)
}

// neverRan spares a node without Docker the look at every process. dockerd leaves its directory in /run when it stops.
func neverRan(traces ...string) bool {
	return !slices.ContainsFunc(traces, func(path string) bool {
		_, err := os.Stat(path)
		return !errors.Is(err, fs.ErrNotExist)
	})
}

func podsOnContainerd(ctx context.Context, settings *config.Config, dirs directories) ([]string, error) {
	// This owner matches no label. Pods that this server once ran on containerd count too.
	daemon, err := containerd.New(containerd.Options{Endpoint: settings.ContainerdEndpoint, Owner: dirs.root + " on Docker"})
	if err != nil {
		return nil, err
	}
	names, err := daemon.Strangers(ctx)
	return names, errors.Join(err, daemon.Close())
}
