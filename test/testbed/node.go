package testbed

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// running is what runs on this node, shared by all tests.
var running struct {
	registry            *registryServer
	containerd, dockerd *program
	server              *serverProgram
}

func backendDaemon() *program {
	if IsDocker() {
		return running.dockerd
	}
	return running.containerd
}

func (s *suite) runOnNode(body func() int) (int, error) {
	if s.twoNodes {
		if err := joinPair(); err != nil {
			return 0, fmt.Errorf("link the nodes: %w", err)
		}
	}
	if err := s.startNode(); err != nil {
		return 0, fmt.Errorf("start the node: %w\n%s", err, logTails(nil))
	}
	if isSecondNode() {
		body = serveMachine
	}
	code := body()
	if !OnHost() {
		// The server goes first and in good order, so that a race in its shutdown counts too.
		if err := running.server.stop(); err != nil {
			return 0, err
		}
	}
	return code, findServerCrashes()
}

func (s *suite) startNode() error {
	var err error
	if running.registry, err = s.startNodeRegistry(); err != nil {
		return err
	}
	if !s.defaultSettings {
		if err := writeCNI(defaultCNI); err != nil {
			return err
		}
	}
	running.containerd = newProgram(Containerd, containerdAnswers)
	if err := running.containerd.restartAs(containerdLaunch(DaemonConfig{})); err != nil {
		return err
	}
	if IsDocker() {
		running.dockerd = newProgram("dockerd", dockerdAnswers)
		if err := running.dockerd.restartAs(dockerdLaunch(DaemonConfig{})); err != nil {
			return err
		}
	}
	if s.defaultSettings {
		running.server, err = startDefaultServer()
	} else {
		running.server, err = startNodeServer(s.serverFlags)
	}
	if err != nil {
		return err
	}
	crictl := fmt.Sprintf("runtime-endpoint: unix://%s\ntimeout: %.0f\n", running.server.socket, Patience.Seconds())
	if err := writeFile("/etc/crictl.yaml", crictl); err != nil {
		return err
	}
	return running.server.waitReady()
}

// Node is one test's handle on the node. Its methods fail that test on an error, and undo what they
// did when it ends. A test that disturbs the server, a daemon or the CNI configuration must not be parallel.
type Node struct {
	// Client talks to the node's server.
	*Client
	Server *Server
	// Daemon is the backend's daemon: Dockerd or Containerd.
	Daemon *Daemon
	// Dockerd is nil on the containerd backend.
	Dockerd *Daemon
	// Containerd also runs under Docker.
	Containerd *Daemon
	Registry   *Registry
}

// Use returns the node once its server is ready. If the test fails, it prints what the server and daemons logged.
func Use(t testing.TB) *Node {
	t.Helper()
	require.NotNil(t, running.server, "TestMain must call testbed.Main")
	offsets := logOffsets()
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(logTails(offsets))
		}
	})
	n := &Node{
		Server:     running.server.handle(t),
		Containerd: &Daemon{Process{t, running.containerd}, containerdLaunch},
		Registry:   &Registry{t, running.registry},
	}
	n.Client, n.Daemon = n.Server.Client, n.Containerd
	if IsDocker() {
		n.Dockerd = &Daemon{Process{t, running.dockerd}, dockerdLaunch}
		n.Daemon = n.Dockerd
		awaitDockerdsContainerd(t)
	}
	n.Server.waitReadyIfPossible()
	return n
}

// Result is what a command or container left when it exited.
type Result struct {
	Stdout, Stderr string
	ExitCode       int
}

// Run runs a program on the node, whatever its exit code.
func (n *Node) Run(name string, args ...string) Result {
	n.t.Helper()
	ctx, cancel := patientContext()
	defer cancel()
	result, err := runCommand(ctx, name, args...)
	require.NoError(n.t, err)
	return result
}

func runCommand(ctx context.Context, name string, args ...string) (Result, error) {
	var stdout, stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, name, args...)
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	code, err := exitCode(cmd.Run())
	if err := errors.Join(err, ctx.Err()); err != nil {
		return Result{}, fmt.Errorf("%s: %w\n%s", cmd, err, &stderr)
	}
	return Result{Stdout: stdout.String(), Stderr: stderr.String(), ExitCode: code}, nil
}

// MustRun runs a program that must succeed, and returns its output without the surrounding white space.
func (n *Node) MustRun(name string, args ...string) string {
	n.t.Helper()
	return n.Run(name, args...).mustSucceed(n.t, name, args)
}

func (r Result) mustSucceed(t testing.TB, name string, args []string) string {
	t.Helper()
	require.Zero(t, r.ExitCode, "%s %q\n%s%s", name, args, r.Stdout, r.Stderr)
	return strings.TrimSpace(r.Stdout)
}

// Docker runs the docker client, as [Node.MustRun] does.
func (n *Node) Docker(args ...string) string {
	n.t.Helper()
	return n.MustRun("docker", args...)
}

// Ctr runs ctr in [ContainerdNamespace], as [Node.MustRun] does.
func (n *Node) Ctr(args ...string) string {
	n.t.Helper()
	return n.MustRun("ctr", append([]string{"--namespace", ContainerdNamespace()}, args...)...)
}

// ContainerdNamespace is the containerd namespace that holds the backend's containers.
func ContainerdNamespace() string {
	if IsDocker() {
		return "moby"
	}
	return "k8s.io"
}

// Crictl runs crictl against the node's server, as [Node.MustRun] does.
func (n *Node) Crictl(args ...string) string {
	n.t.Helper()
	return n.MustRun("crictl", args...)
}
