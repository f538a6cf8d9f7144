package testbed

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httputil"
	netrpc "net/rpc"
	"net/url"
	"os"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// TwoNodes adds a second node, on the other backend; see [Node.Machines]. The tests run on the first.
// A veth pair joins the two, and the second pulls what the tests push to the first one's registry.
func TwoNodes() Option {
	return func(s *suite) { s.twoNodes = true }
}

const (
	secondVariable = "TESTBED_SECOND_NODE"
	// pairLink is the name of each node's end of the veth pair.
	pairLink = "testbed0"
)

type identity struct{ name, address string }

// A node has its address only where there are two.
var (
	firstNode  = identity{"testbed", "10.87.0.1"}
	secondNode = identity{"testbed-2", "10.87.0.2"}
)

func isSecondNode() bool { return os.Getenv(secondVariable) != "" }

func thisNode() identity {
	if isSecondNode() {
		return secondNode
	}
	return firstNode
}

func otherBackend(backend string) string {
	if backend == Docker {
		return Containerd
	}
	return Docker
}

// launchPair runs two nodes side by side, so that neither sees the other's processes, mounts or cgroups.
// The first drives the second through a socket pair, and the second ends when that closes.
func launchPair(ctx context.Context, first nodePlan) (int, error) {
	sockets, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, fmt.Errorf("create a socket pair: %w", err)
	}
	second := first
	second.backend, second.env = otherBackend(first.backend), append(slices.Clone(first.env), secondVariable+"=1")
	first.socket, second.socket = os.NewFile(uintptr(sockets[0]), "first"), os.NewFile(uintptr(sockets[1]), "second")
	defer first.socket.Close()
	defer second.socket.Close()

	var firstCode int
	second.started = func(secondPid int) (err error) {
		first.started = func(firstPid int) error {
			// A node notices the other's end only if no copy of that one's socket is open here.
			return errors.Join(first.socket.Close(), second.socket.Close(), addVeth(firstPid, secondPid))
		}
		firstCode, err = launchNode(ctx, first)
		return err
	}
	secondCode, err := launchNode(ctx, second)
	return max(firstCode, secondCode), err
}

// addVeth creates each end in its node, so the host never has either.
func addVeth(pid, peerPid int) error {
	veth := netlink.NewVeth(netlink.NewLinkAttrs())
	veth.Name, veth.Namespace = pairLink, netlink.NsPid(pid)
	veth.PeerName, veth.PeerNamespace = pairLink, netlink.NsPid(peerPid)
	if err := netlink.LinkAdd(veth); err != nil {
		return fmt.Errorf("join the nodes by a veth pair: %w", err)
	}
	return nil
}

// inheritedSocket is [nodePlan.socket], which each stage gets as its first extra file.
func inheritedSocket() *os.File { return os.NewFile(3, "the other node") }

// joinPair takes up this node's ends of the socket pair and of the veth pair.
func joinPair() error {
	socket := inheritedSocket()
	conn, err := net.FileConn(socket)
	if err := errors.Join(err, socket.Close()); err != nil {
		return err
	}
	if isSecondNode() {
		pair.toFirst = conn
	} else {
		local, remote := net.Pipe()
		go serveCalls(remote)
		pair.first, pair.second = netrpc.NewClient(local), netrpc.NewClient(conn)
	}

	var link netlink.Link
	// The launcher adds it once both nodes have started.
	if err := poll(func() (err error) { link, err = netlink.LinkByName(pairLink); return err }); err != nil {
		return err
	}
	address, err := netlink.ParseAddr(thisNode().address + "/24")
	if err != nil {
		return err
	}
	return errors.Join(netlink.AddrAdd(link, address), netlink.LinkSetUp(link))
}

// startNodeRegistry gives each node a registry on its own loopback. The first node holds the images of both.
func (s *suite) startNodeRegistry() (*registryServer, error) {
	store := net.JoinHostPort(firstNode.address, "5000")
	if isSecondNode() {
		return serveRegistry(httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: store}))
	}
	r, err := startRegistry()
	if err != nil || !s.twoNodes {
		return r, err
	}
	listener, err := net.Listen("tcp", store)
	if err != nil {
		return nil, fmt.Errorf("share the registry: %w", err)
	}
	go func() { _ = http.Serve(listener, r.store) }()
	return r, nil
}
