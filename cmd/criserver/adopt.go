package main

import (
	"context"
	"errors"
	"net"
	"slices"

	"github.com/criserver/criserver/internal/config"
	"github.com/criserver/criserver/internal/cridockerd"
	"github.com/criserver/criserver/internal/socket"
	"github.com/criserver/criserver/internal/state"
	"github.com/criserver/criserver/runtime"
)

// newCRIDockerd leaves cri-dockerd's socket out where criserver serves on that path itself, by its setting
// or on a listener from systemd.
func newCRIDockerd(settings *config.Config, dirs directories, listeners []net.Listener) *cridockerd.Node {
	path := config.SocketPath(settings.CRIDockerdEndpoint)
	own, _ := resolveLinks(config.SocketPath(settings.Endpoint)) // A path that leads nowhere is not cri-dockerd's.
	if resolved, _ := resolveLinks(path); resolved == own || slices.ContainsFunc(listeners, func(l net.Listener) bool { return socket.Serves(l, path) }) {
		path = ""
	}
	return cridockerd.New(cridockerd.Options{
		DockerEndpoint: settings.DockerEndpoint, Socket: path, RootDir: settings.CRIDockerdRoot, CNICacheDir: settings.CNICacheDir, Owner: dirs.root,
	})
}

// surveyAdoption returns, by sandbox ID, why a pod could not be adopted. It changes nothing, and may run beside either server.
func surveyAdoption(ctx context.Context, settings *config.Config) (refused map[string]error, err error) {
	dirs, err := resolveDirectories(settings)
	if err != nil {
		return nil, err
	}
	daemon, err := newBackend(settings, dirs, nil)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, daemon.Close()) }()
	facts, err := daemon.Connect(ctx)
	if err != nil {
		return nil, err
	}
	pods, err := newCRIDockerd(settings, dirs, nil).Pods(ctx, facts, dirs.holds)
	refused = map[string]error{}
	for _, pod := range pods {
		if pod.Refusal != nil {
			refused[pod.ID] = pod.Refusal
		}
	}
	return refused, err
}

// forgetAdopted deletes the records of adopted pods, and leaves the pods running. The server must have stopped.
func forgetAdopted(settings *config.Config) error {
	dirs, err := resolveDirectories(settings)
	if err != nil {
		return err
	}
	store, err := state.Open(dirs.root)
	if err != nil {
		return err
	}
	return errors.Join(runtime.ForgetAdopted(store, dirs.ownRun("pods")), store.Close())
}
