// Package dockershim gives a test the CRI server that a Docker node is leaving.
//
// That is the cri-dockerd whose path is in PEER. Without PEER it is a stand-in, which makes Docker containers,
// a CNI cache, checkpoints and log links in cri-dockerd's layout. The same tests pass on both.
package dockershim

import (
	"context"
	"net"
	"os"
	"sync"
	"testing"

	"github.com/containernetworking/cni/libcni"
	"github.com/docker/docker/client"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

// cri-dockerd's defaults.
const (
	Socket        = "/run/cri-dockerd.sock"
	CheckpointDir = "/var/lib/cri-dockerd/sandbox"
	CNICacheDir   = "/var/lib/cni/cache"
)

// Server is a client of the old server.
type Server struct {
	*testbed.Client
	// Stop ends the server, and leaves its pods running. The end of the test does that too.
	Stop func()
}

// Start starts the old server on a node that has the pause image.
func Start(t testing.TB, n *testbed.Node) *Server {
	t.Helper()
	s := &Server{Client: n.Connect(Socket)}
	if peer := os.Getenv("PEER"); peer != "" {
		s.Stop = StartPeer(n, peer).End
	} else {
		s.Stop = startStandIn(t)
	}
	s.WaitReady()
	return s
}

// StartPeer runs a cri-dockerd binary on [Socket] until the test ends.
func StartPeer(n *testbed.Node, binary string) *testbed.Process {
	old := n.Connect(Socket)
	answers := func(ctx context.Context) error {
		_, err := old.Runtime.Version(ctx, &runtimeapi.VersionRequest{})
		return err
	}
	return n.StartProcess("peer", answers, binary, "--container-runtime-endpoint=unix://"+Socket,
		"--network-plugin=cni", "--cni-bin-dir="+testbed.CNIBinDir, "--cni-conf-dir="+testbed.CNIConfDir,
		"--pod-infra-container-image="+testbed.PauseImage, "--streaming-bind-addr=127.0.0.1")
}

// standIn has only the calls that kubelet needs to run pods whose images are present.
type standIn struct {
	runtimeapi.UnimplementedRuntimeServiceServer
	runtimeapi.UnimplementedImageServiceServer
	docker *client.Client
	cni    *libcni.CNIConfig
	// starting holds the UIDs of the pods that are not listed yet. kubelet would replace one that it saw with no address.
	starting sync.Map
}

func startStandIn(t testing.TB) (stop func()) {
	docker, err := client.NewClientWithOpts(client.WithHost("unix://"+testbed.DockerSocket), client.WithAPIVersionNegotiation())
	require.NoError(t, err)
	require.NoError(t, os.MkdirAll(CheckpointDir, 0o755))
	listener, err := new(net.ListenConfig).Listen(t.Context(), "unix", Socket)
	require.NoError(t, err)
	s, server := &standIn{docker: docker, cni: libcni.NewCNIConfigWithCacheDir([]string{testbed.CNIBinDir}, CNICacheDir, nil)}, grpc.NewServer()
	runtimeapi.RegisterRuntimeServiceServer(server, s)
	runtimeapi.RegisterImageServiceServer(server, s)
	go func() { _ = server.Serve(listener) }() // It fails only if it is stopped first.
	stop = sync.OnceFunc(func() {
		server.GracefulStop()
		assert.NoError(t, docker.Close())
	})
	t.Cleanup(stop)
	return stop
}
