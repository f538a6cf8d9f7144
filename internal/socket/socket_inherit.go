package socket

import (
	"errors"
	"fmt"
	"net"
	"os"

	"github.com/coreos/go-systemd/v22/activation"
	"github.com/sirupsen/logrus"
)

// Inherited returns the sockets that systemd passed. Closing one leaves it in place for the next server.
func Inherited() ([]net.Listener, error) {
	var listeners []net.Listener
	for _, file := range activation.Files(true) {
		listener, err := net.FileListener(file)
		if err = errors.Join(err, file.Close()); err != nil {
			return nil, fmt.Errorf("use systemd's socket %s: %w", file.Name(), err)
		}
		// CRI has no authentication: whoever can connect is root. A TCP or abstract socket has no file mode to keep others out.
		address := listener.Addr()
		info, err := os.Stat(address.String())
		if address.Network() != "unix" || err != nil {
			return nil, fmt.Errorf("systemd passed the %s socket %s, which is not a file (give ListenStream= a path, and restart the socket unit)", address.Network(), address)
		}
		if info.Mode().Perm()&0o077 != 0 {
			logrus.Warnf("Socket %s has mode %04o, and whoever can use it is root on this node: set SocketMode=0600 in its unit", address, info.Mode().Perm())
		}
		listeners = append(listeners, listener)
	}
	return listeners, nil
}

// Serves reports whether listener is the socket at path, however the path is spelled.
func Serves(listener net.Listener, path string) bool {
	own, err := os.Stat(listener.Addr().String())
	if err != nil {
		return false
	}
	other, err := os.Stat(path)
	return err == nil && os.SameFile(own, other)
}
