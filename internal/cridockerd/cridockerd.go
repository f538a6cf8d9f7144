// Package cridockerd reads what cri-dockerd has left on a node, and turns it into our records.
//
// cri-dockerd keeps no state of its own that a pod needs. A pod is its containers' names and labels in
// Docker, the files that Docker made for its pause container, and libcni's cache of its ADD. Reading
// changes nothing, so it may run beside cri-dockerd.
package cridockerd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"syscall"

	"github.com/containernetworking/cni/libcni"
	"github.com/docker/docker/client"

	"github.com/criserver/criserver/internal/host"
)

// Options say where cri-dockerd and its files are.
type Options struct {
	// DockerEndpoint is a unix:// address.
	DockerEndpoint string
	// Socket is the path of cri-dockerd's socket. It is empty where criserver serves on that path itself.
	Socket string
	// RootDir may be empty.
	RootDir     string
	CNICacheDir string
	// Owner is this server's owner label.
	Owner string
}

// Node is cri-dockerd's part of a node.
type Node struct {
	options Options
	cni     *libcni.CNIConfig
}

// New neither contacts Docker nor reads a file.
func New(options Options) *Node {
	return &Node{options: options, cni: libcni.NewCNIConfigWithCacheDir(nil, options.CNICacheDir, nil)}
}

// docker returns a new client, because a client negotiates its version only once and Docker may be replaced.
func (n *Node) docker() (*client.Client, error) {
	return client.NewClientWithOpts(client.WithHost(n.options.DockerEndpoint), client.WithAPIVersionNegotiation(), client.WithUserAgent("criserver"))
}

const howToStop = "stop kubelet, and run: systemctl disable --now cri-docker.socket cri-docker.service"

// Stopped returns an error while cri-dockerd may still change its pods. It looks for the process too,
// which may serve on a socket that we were not told of.
func (n *Node) Stopped(ctx context.Context) error {
	pids, err := host.Daemons("cri-dockerd")
	if err != nil {
		return err
	}
	if len(pids) > 0 {
		return fmt.Errorf("cri-dockerd still runs, as process %d (%s)", pids[0], howToStop)
	}
	return n.answers(ctx)
}

// answers takes a connection for an answer. If systemd holds the socket, any call would start cri-dockerd again.
func (n *Node) answers(ctx context.Context) error {
	if n.options.Socket == "" {
		return nil
	}
	conn, err := new(net.Dialer).DialContext(ctx, "unix", n.options.Socket)
	switch {
	case errors.Is(err, syscall.ENOENT), errors.Is(err, syscall.ECONNREFUSED):
		return nil
	case err != nil:
		return fmt.Errorf("cannot tell whether cri-dockerd has stopped: %w", err)
	}
	_ = conn.Close()
	return fmt.Errorf("cri-dockerd still answers at %s (%s)", n.options.Socket, howToStop)
}

// Release removes the two files that cri-dockerd removes with a pod, and that nothing else would. With the
// checkpoint left, cri-dockerd would list the pod again if the node went back to it (its core/sandbox_list.go).
func (n *Node) Release(ctx context.Context, podID string) error {
	// With no plugins, this only removes the cache entry.
	err := n.cni.DelNetworkList(ctx, &libcni.NetworkConfigList{Name: loopbackNetwork}, &libcni.RuntimeConf{ContainerID: podID, IfName: podInterface})
	if n.options.RootDir == "" {
		return err
	}
	if gone := os.Remove(filepath.Join(n.options.RootDir, "sandbox", podID)); !errors.Is(gone, fs.ErrNotExist) {
		return cmp.Or(gone, err)
	}
	return err
}
