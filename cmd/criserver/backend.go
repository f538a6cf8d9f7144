package main

import (
	"os"
	"path/filepath"

	"github.com/sirupsen/logrus"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/config"
	"github.com/criserver/criserver/network"
	"github.com/criserver/criserver/runtime/containerd"
	"github.com/criserver/criserver/runtime/docker"
)

// daemonBackend runs containers and keeps images on one daemon.
type daemonBackend interface {
	backend.Backend
	backend.ImageStore
}

// newBackend neither contacts the daemon nor writes to disk. observe may be nil.
func newBackend(settings *config.Config, dirs directories, observe backend.Observer) (daemonBackend, error) {
	daemon, err := newDriver(settings, dirs, observe)
	if err != nil {
		return nil, err
	}
	daemon.SetHandlers(handlersOf(settings))
	return daemon, nil
}

func newDriver(settings *config.Config, dirs directories, observe backend.Observer) (daemonBackend, error) {
	if settings.Backend == config.Docker {
		return docker.New(docker.Options{
			Endpoint:    settings.DockerEndpoint,
			Owner:       dirs.root,
			Adopted:     dirs.holds,
			SpoolBytes:  settings.DockerSpoolSize,
			CDISpecDirs: settings.CDISpecDirs,
			Observe:     observe,
		})
	}
	return containerd.New(containerd.Options{
		Endpoint:    settings.ContainerdEndpoint,
		Namespace:   settings.ContainerdNamespace,
		Owner:       dirs.root,
		Snapshotter: settings.ContainerdSnapshotter,
		SyncLayers:  !settings.VolatileLayers,
		RunDir:      dirs.ownRun("containerd"),
		CDISpecDirs: settings.CDISpecDirs,
		Pulls:       settings.Pulls,
		LabelKind:   settings.Pause != config.PauseMinimal,
		Observe:     observe,
	})
}

// removeCreateJournal removes the directory in which earlier releases recorded each Docker create that was under way.
func removeCreateJournal(dirs directories) {
	if err := os.RemoveAll(filepath.Join(dirs.root, "docker-creates")); err != nil {
		logrus.WithError(err).Warn("A directory that is no longer used was not removed")
	}
}

func newCNI(settings *config.Config, dirs directories, observe backend.Observer) *network.CNI {
	return network.NewCNI(network.Options{
		BinDirs:      settings.CNIBinDirs,
		ConfDir:      settings.CNIConfDir,
		ConfTemplate: settings.CNIConfTemplate,
		CacheDir:     settings.CNICacheDir,
		Timeout:      settings.CNITimeout,
		Owner:        dirs.root,
		Observe:      observe,
	})
}
