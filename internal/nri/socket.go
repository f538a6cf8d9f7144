package nri

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"sync"
	"syscall"

	"github.com/sirupsen/logrus"

	"github.com/criserver/criserver/internal/errclass"
)

// TakenFix says what to do when another server has the socket.
const TakenFix = `If that is containerd, turn its CRI plugin off, or set disable = true under [plugins."io.containerd.nri.v1.nri"] in its config.toml, and restart it.`

// A socket is where plugins connect. The NRI library deletes whatever is at its path when it starts and
// stops, and cannot listen anew (startListener, in its adaptation.go). So it listens elsewhere, and we
// hold this path and relay each connection.
type socket struct {
	path string
	// library is a descriptor of the library's socket file.
	library *os.File

	mu       sync.Mutex
	listener *net.UnixListener
	// file tells our socket from one that has replaced it.
	file   fs.FileInfo
	err    error
	closed bool
}

// claim makes sure that the path leads to us, unless another server listens there.
func (s *socket) claim() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed || s.holds() {
		return nil
	}
	log := logrus.WithField("socket", s.path)
	if s.listener != nil {
		log.Warn("Our NRI socket has been removed or replaced")
		_ = s.listener.Close()
		s.listener = nil
	}
	err := s.listen()
	if err == nil {
		log.Info("Listening for NRI plugins")
	} else if s.err == nil || s.err.Error() != err.Error() {
		log.WithError(err).Error("NRI plugins cannot connect, so new containers run without their adjustments")
	}
	s.err = err
	return err
}

func (s *socket) holds() bool {
	found, err := os.Lstat(s.path)
	return err == nil && s.listener != nil && os.SameFile(found, s.file)
}

func (s *socket) listen() error {
	if found, err := os.Lstat(s.path); err == nil {
		if found.Mode().Type() != fs.ModeSocket {
			return errclass.WrongState.Errorf("nri-socket %s exists and is not a socket (remove it, or choose another path)", s.path)
		}
		if !abandoned(s.path) {
			return errclass.WrongState.Errorf("another server listens on nri-socket %s, so NRI plugins would not see this node's containers. %s", s.path, TakenFix)
		}
		if err := os.Remove(s.path); err != nil {
			return fmt.Errorf("nri-socket: %w", err)
		}
	}
	if err := os.MkdirAll(filepath.Dir(s.path), 0o700); err != nil {
		return fmt.Errorf("nri-socket: %w", err)
	}
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: s.path})
	if err != nil {
		return fmt.Errorf("nri-socket: %w", err)
	}
	listener.SetUnlinkOnClose(false)
	if s.file, err = os.Lstat(s.path); err != nil {
		return errors.Join(fmt.Errorf("nri-socket: %w", err), listener.Close())
	}
	s.listener = listener
	go s.accept(listener)
	return nil
}

// abandoned reports whether no process has a socket open. A listener would log each connection as a failed
// plugin, so this asks for one of the wrong type, which the kernel refuses in one way or the other.
func abandoned(path string) bool {
	conn, err := net.Dial("unixgram", path)
	if err == nil {
		_ = conn.Close()
	}
	return errors.Is(err, syscall.ECONNREFUSED)
}

// accept gives the path up after a failure, so that the next claim listens anew.
func (s *socket) accept(listener *net.UnixListener) {
	for {
		plugin, err := listener.Accept()
		if err == nil {
			go s.relay(plugin)
			continue
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.listener == listener {
			s.release()
		}
		return
	}
}

func (s *socket) relay(plugin net.Conn) {
	defer plugin.Close()
	// A plugin speaks first. What only connects, such as criserver check, is none.
	from := bufio.NewReader(plugin)
	if _, err := from.Peek(1); err != nil {
		return
	}
	library, err := net.Dial("unix", fmt.Sprintf("/proc/self/fd/%d", s.library.Fd()))
	if err != nil {
		logrus.WithError(err).Error("Cannot connect an NRI plugin")
		return
	}
	go func() {
		defer library.Close()
		_, _ = io.Copy(library, from)
	}()
	_, _ = io.Copy(plugin, library)
}

// release removes the socket only if it is still ours.
func (s *socket) release() {
	if s.holds() {
		_ = os.Remove(s.path) // What stays is abandoned, and the next claim replaces it.
	}
	if s.listener != nil {
		_ = s.listener.Close()
		s.listener = nil
	}
}

func (s *socket) close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = true
	s.release()
}
