package testbed

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

const serverName = "criserver"

var extraServers atomic.Int32

// serverProgram is a server with its own socket and state.
type serverProgram struct {
	*program
	socket, root string
	// defaults apply unless a test gives a flag of the same name. Each has the form --name=value.
	defaults []string
	conn     *grpc.ClientConn
}

func newServerProgram(name, socket string, flags ...string) (*serverProgram, error) {
	conn, err := dial(socket)
	if err != nil {
		return nil, err
	}
	s := &serverProgram{socket: socket, root: filepath.Join("/var/lib", name), conn: conn}
	s.program = newProgram(name, func(ctx context.Context) error {
		_, err := runtimeapi.NewRuntimeServiceClient(conn).Status(ctx, &runtimeapi.StatusRequest{})
		return err
	})
	s.defaults = []string{
		"--backend=" + Backend(),
		"--container-runtime-endpoint=unix://" + socket,
		"--root-directory=" + s.root,
		"--cni-bin-dir=" + CNIBinDir,
		"--cni-conf-dir=" + CNIConfDir,
		"--pod-infra-container-image=" + PauseImage,
	}
	if !IsDocker() {
		s.defaults = append(s.defaults, "--runtime-handlers="+CrunHandler+"="+crunPath())
	}
	s.defaults = overrideFlags(s.defaults, flags)
	return s, nil
}

func startNodeServer(flags []string) (*serverProgram, error) {
	if IsBuiltin() {
		conn, err := dial(ContainerdSocket)
		return &serverProgram{program: running.containerd, socket: ContainerdSocket, conn: conn}, err
	}
	s, err := newServerProgram(serverName, "/run/criserver/criserver.sock", flags...)
	if err != nil {
		return nil, err
	}
	if OnHost() {
		return s, s.restartAs(launch{unit: serverName})
	}
	return s, s.restartAs(s.launchWith(nil))
}

// overrideFlags drops the defaults that flags name again, because a repeated list flag would add to its list.
func overrideFlags(defaults, flags []string) []string {
	name := func(flag string) string {
		name, _, _ := strings.Cut(flag, "=")
		return name
	}
	kept := slices.DeleteFunc(slices.Clone(defaults), func(def string) bool {
		return slices.ContainsFunc(flags, func(flag string) bool { return name(flag) == name(def) })
	})
	return append(kept, flags...)
}

func (s *serverProgram) launchWith(flags []string) launch {
	return launch{command: append([]string{serverName}, overrideFlags(s.defaults, flags)...)}
}

func (s *serverProgram) waitReady() error {
	return poll(func() error {
		if s.pid() == 0 {
			return finalError{fmt.Errorf("%s is not running", s.name)}
		}
		return runtimeReady(runtimeapi.NewRuntimeServiceClient(s.conn))
	})
}

func (s *serverProgram) handle(t testing.TB) *Server {
	return &Server{Process: Process{t, s.program}, Client: newClient(t, s.socket, s.conn), Root: s.root, server: s}
}

// Server controls a criserver process, and is a client of it.
type Server struct {
	Process
	*Client
	// Root is its --root-directory.
	Root   string
	server *serverProgram
}

// Start starts the server as it last ran. It waits for RuntimeReady, unless a daemon is stopped or frozen.
func (s *Server) Start() {
	s.Client.t.Helper()
	s.Process.Start()
	s.waitReadyIfPossible()
}

// Restart is Stop, then Start.
func (s *Server) Restart() {
	s.Client.t.Helper()
	s.Stop()
	s.Start()
}

// Reconfigure is Restart with further flags, which last until the test ends or reconfigures again.
func (s *Server) Reconfigure(flags ...string) {
	s.Client.t.Helper()
	s.Launch(flags...)
	s.waitReadyIfPossible()
}

// Launch is Reconfigure for a server that may never be ready: it only waits for an answer to Status.
func (s *Server) Launch(flags ...string) {
	s.Client.t.Helper()
	s.relaunch(s.server.launchWith(flags))
}

// Replace is Restart with another program on the node's PATH, as an upgrade does it: the flags stay.
// The usual program is back when the test ends.
func (s *Server) Replace(program string) {
	t := s.Client.t
	t.Helper()
	runAs := func(program string) error {
		next := s.program.currentLaunch()
		next.command = append([]string{program}, next.command[1:]...)
		return s.program.restartAs(next)
	}
	t.Cleanup(func() {
		if s.program.currentLaunch().command[0] != serverName {
			assert.NoError(t, runAs(serverName))
		}
	})
	require.NoError(t, runAs(program))
	s.waitReadyIfPossible()
}

func (s *Server) waitReadyIfPossible() {
	s.Client.t.Helper()
	s.program.mu.Lock()
	frozen := s.program.frozen
	s.program.mu.Unlock()
	if s.Pid() != 0 && !frozen && backendDaemon().serving() && running.containerd.serving() {
		require.NoError(s.Client.t, s.server.waitReady())
	}
}

// NewServer runs a further server on the node's daemon until the test ends, and waits until it is ready.
// It has its own socket, state, CNI cache and containerd namespace.
func (n *Node) NewServer(flags ...string) *Server {
	n.t.Helper()
	s := n.LaunchServer(flags...)
	s.waitReadyIfPossible()
	return s
}

// LaunchServer is NewServer for a server that may never be ready: it only waits for an answer to Status.
func (n *Node) LaunchServer(flags ...string) *Server {
	n.t.Helper()
	s := n.extraServer(flags)
	require.NoError(n.t, s.restartAs(s.launchWith(nil)))
	return s.handle(n.t)
}

// RunServer runs a further server that is expected to exit by itself, as it does for a bad flag.
func (n *Node) RunServer(flags ...string) Result {
	n.t.Helper()
	return n.Run(serverName, n.extraServer(flags).defaults...)
}

func (n *Node) extraServer(flags []string) *serverProgram {
	n.t.Helper()
	name := fmt.Sprintf("%s-%d", serverName, 1+extraServers.Add(1))
	own := []string{"--cni-cache-dir=/var/lib/cni-" + name}
	if !IsDocker() {
		own = append(own, "--containerd-namespace="+name)
	}
	s, err := newServerProgram(name, filepath.Join("/run", name, "criserver.sock"), overrideFlags(own, flags)...)
	require.NoError(n.t, err)
	n.t.Cleanup(func() {
		assert.NoError(n.t, s.stop())
		assert.NoError(n.t, s.conn.Close())
	})
	return s
}
