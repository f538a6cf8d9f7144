package runtime

import (
	"context"
	"fmt"
	"net"
	"strconv"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/spec/validate"
	"github.com/criserver/criserver/network"
	"github.com/criserver/criserver/streaming"
)

// Exec returns the URL at which a command can be run.
func (s *Service) Exec(_ context.Context, request *runtimeapi.ExecRequest) (*runtimeapi.ExecResponse, error) {
	if err := validate.Command(request.GetCmd()); err != nil {
		return nil, err
	}
	c, err := s.findRunning(request.GetContainerId())
	if err != nil {
		return nil, err
	}
	request.ContainerId = c.View().GetId()
	return s.options.Streams.GetExec(request)
}

// Attach returns the URL at which a container's streams can be joined.
func (s *Service) Attach(_ context.Context, request *runtimeapi.AttachRequest) (*runtimeapi.AttachResponse, error) {
	c, err := s.findRunning(request.GetContainerId())
	if err != nil {
		return nil, err
	}
	request.ContainerId = c.View().GetId()
	return s.options.Streams.GetAttach(request)
}

// PortForward returns the URL at which a pod's ports can be reached.
func (s *Service) PortForward(_ context.Context, request *runtimeapi.PortForwardRequest) (*runtimeapi.PortForwardResponse, error) {
	for _, port := range request.GetPort() {
		if err := validate.Port("port", port); err != nil {
			return nil, err
		}
	}
	p, err := s.findPod(request.GetPodSandboxId())
	if err != nil {
		return nil, err
	}
	if err := p.ready(); err != nil {
		return nil, err
	}
	request.PodSandboxId = p.View().GetId()
	return s.options.Streams.GetPortForward(request)
}

// Streaming returns what the streaming server calls once a client has connected.
func (s *Service) Streaming() streaming.Runtime { return streamer{s} }

// A streamer does not ask whether the daemon is there: its call was let in with its URL, and lasts as long as its own connection.
type streamer struct{ *Service }

func (s streamer) Exec(ctx context.Context, containerID string, command []string, streams backend.Streams) (int, error) {
	c, err := s.running(containerID)
	if err != nil {
		return 0, err
	}
	return s.exec(ctx, c, command, streams)
}

func (s streamer) Attach(ctx context.Context, containerID string, streams backend.Streams) error {
	c, err := s.running(containerID)
	if err != nil {
		return err
	}
	v, log := c.View(), c.log.Load()
	if log == nil {
		return errclass.WrongState.Errorf("the output of container %s is not being followed", v.GetId())
	}
	// How the container was made decides these, whatever the client asked for.
	streams.TTY = v.GetTty()
	if !v.GetStdin() {
		streams.Stdin = nil
	}
	return s.backend.Attach(ctx, s.ref(c), streams, log.Tap)
}

// Dial does not need the daemon, so a forward outlives its restart.
func (s streamer) Dial(ctx context.Context, podID string, port int32) (net.Conn, error) {
	p, err := s.pods.Find(podID)
	if err != nil {
		return nil, err
	}
	if err := p.ready(); err != nil {
		return nil, err
	}
	v := p.View()
	conn, err := network.Dial(ctx, v.paths().Net, port)
	if err == nil || !s.sandboxed(v) {
		return conn, err
	}
	// Kata and gVisor have a network stack of their own, with its own loopback. It takes the packets that
	// enter the pod's interface, so only a connection from outside the namespace reaches it.
	for _, ip := range v.GetIps() {
		if conn, err = new(net.Dialer).DialContext(ctx, "tcp", net.JoinHostPort(ip, strconv.Itoa(int(port)))); err == nil {
			return conn, nil
		}
		err = fmt.Errorf("nothing in the pod answers on port %d (in a sandbox, a server must listen on the pod's address, not only on localhost): %w", port, err)
	}
	return nil, err
}
