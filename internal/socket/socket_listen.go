// Package socket opens the server's own sockets, for root only and for one server only.
package socket

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const probeTimeout = 5 * time.Second

// Listen creates a socket that only its owner can use. It replaces a stale socket, and refuses a
// live one or any other kind of file.
func Listen(ctx context.Context, path string) (net.Listener, error) {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return nil, fmt.Errorf("create the socket's directory: %w", err)
	}
	// Without the lock, two servers that start together could each find the socket stale.
	lock, err := lockBeside(path)
	if err != nil {
		return nil, err
	}
	listener, err := bind(ctx, path)
	if err != nil {
		return nil, errors.Join(err, lock.Close())
	}
	listener.lock = lock
	return listener, nil
}

func lockBeside(path string) (*os.File, error) {
	lock, err := os.OpenFile(path+".lock", os.O_RDWR|os.O_CREATE|unix.O_NOFOLLOW, 0o600)
	if err != nil {
		return nil, fmt.Errorf("lock the socket: %w", err)
	}
	if err = unix.Flock(int(lock.Fd()), unix.LOCK_EX|unix.LOCK_NB); errors.Is(err, unix.EWOULDBLOCK) {
		return nil, errors.Join(inUse(path), lock.Close())
	} else if err != nil {
		return nil, errors.Join(fmt.Errorf("lock %s: %w", lock.Name(), err), lock.Close())
	}
	return lock, nil
}

func inUse(path string) error {
	return fmt.Errorf("socket %s is in use by another server (stop it and its socket unit, or choose another --container-runtime-endpoint)", path)
}

func bind(ctx context.Context, path string) (*ownedListener, error) {
	if err := removeStale(ctx, path); err != nil {
		return nil, err
	}
	// Linux gives the file the mode that the socket has at bind, so it is never open to others.
	config := net.ListenConfig{Control: func(_, _ string, raw syscall.RawConn) error {
		var chmodErr error
		err := raw.Control(func(fd uintptr) { chmodErr = unix.Fchmod(int(fd), 0o600) })
		return errors.Join(err, chmodErr)
	}}
	listener, err := config.Listen(ctx, "unix", path)
	if err != nil {
		return nil, err
	}
	file, err := os.Lstat(path)
	if err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	if local, ok := listener.(*net.UnixListener); ok {
		local.SetUnlinkOnClose(false)
	}
	return &ownedListener{Listener: listener, path: path, file: file}, nil
}

func removeStale(ctx context.Context, path string) error {
	file, err := os.Lstat(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	if file.Mode().Type() != fs.ModeSocket {
		return fmt.Errorf("%s exists and is not a socket (remove it, or choose another --container-runtime-endpoint)", path)
	}
	conn, err := (&net.Dialer{Timeout: probeTimeout}).DialContext(ctx, "unix", path)
	switch {
	case err == nil:
		return errors.Join(inUse(path), conn.Close())
	case errors.Is(err, unix.ECONNREFUSED):
		return os.Remove(path)
	}
	return fmt.Errorf("cannot tell whether socket %s is in use: %w", path, err)
}

type ownedListener struct {
	net.Listener
	path   string
	file   fs.FileInfo
	lock   *os.File
	closed sync.Once
}

// Close removes the socket, unless another server has since put its own there.
func (l *ownedListener) Close() (err error) {
	l.closed.Do(func() {
		if now, statErr := os.Lstat(l.path); statErr == nil && os.SameFile(now, l.file) {
			err = os.Remove(l.path)
		}
		err = errors.Join(err, l.Listener.Close(), l.lock.Close())
	})
	return err
}
