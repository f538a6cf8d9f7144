package network

import (
	"context"
	"fmt"
	"net"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/host/nsthread"
)

// join moves a thread of nsthread.Run into pinned namespaces. No thread can join a user namespace.
func join(paths backend.Namespaces) error {
	for _, p := range pinsOf(paths) {
		if err := nsthread.Enter(p.path, p.flag); err != nil {
			return fmt.Errorf("enter the pod's %s namespace %s: %w", p.kind, p.path, err)
		}
	}
	return nil
}

// bringUpLoopback does in three system calls what the loopback plugin needs two processes for.
func bringUpLoopback() error {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("bring lo up: %w", err)
	}
	defer func() { _ = unix.Close(socket) }()
	request, err := unix.NewIfreq("lo")
	if err == nil {
		request.SetUint16(unix.IFF_UP | unix.IFF_LOOPBACK | unix.IFF_RUNNING)
		err = unix.IoctlIfreq(socket, unix.SIOCSIFFLAGS, request)
	}
	if err != nil {
		return fmt.Errorf("bring lo up: %w", err)
	}
	return nil
}

// Dial connects to a TCP port on a pod's IPv4 loopback, or else its IPv6 one. An empty netNS is the node's.
func Dial(ctx context.Context, netNS string, port int32) (net.Conn, error) {
	if !isPort(port) {
		return nil, errclass.Invalid.Errorf("port %d is not from 1 to 65535", port)
	}
	var conn net.Conn
	err := nsthread.Run(func() error {
		if err := join(backend.Namespaces{Net: netNS}); err != nil {
			return err
		}
		// With one literal address, the dialer makes its socket on this thread.
		var dialer net.Dialer
		var v4, v6 error
		if conn, v4 = dialer.DialContext(ctx, "tcp4", "127.0.0.1:"+strconv.Itoa(int(port))); v4 == nil {
			return nil
		}
		if conn, v6 = dialer.DialContext(ctx, "tcp6", "[::1]:"+strconv.Itoa(int(port))); v6 == nil {
			return nil
		}
		return fmt.Errorf("nothing in the pod answers on port %d: %w; %w", port, v4, v6)
	})
	return conn, err
}
