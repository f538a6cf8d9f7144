// Package state keeps one record for the node, and a directory with one record for each pod and container.
//
// A record is replaced by rename, so a crash of the server leaves the old one or the new one. Pod and
// container records are not synced: a power cut ends their processes too, and what it tears is
// rebuilt from the daemon's labels.
package state

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	"github.com/criserver/criserver/proto/statev1"
)

const (
	nodeFile   = "node"
	tempSuffix = ".new"

	podsDir, containersDir = "pods", "containers"
)

// Store is a locked root directory.
type Store struct {
	Pods       Records[statev1.Pod, *statev1.Pod]
	Containers Records[statev1.Container, *statev1.Container]

	root string
	lock *os.File
}

// Open creates the root directory if need be, for root alone, and locks it against a second server.
func Open(root string) (*Store, error) {
	lock, err := lockDirectory(root)
	if err != nil {
		return nil, err
	}
	s := &Store{root: root, lock: lock}
	s.Pods.dir, s.Containers.dir = filepath.Join(root, podsDir), filepath.Join(root, containersDir)
	if _, err = ReadNode(root); err == nil {
		err = errors.Join(lock.Chmod(0o700), os.MkdirAll(s.Pods.dir, 0o700), os.MkdirAll(s.Containers.dir, 0o700))
	}
	if err != nil {
		return nil, errors.Join(err, lock.Close())
	}
	return s, nil
}

func lockDirectory(root string) (*os.File, error) {
	if err := os.MkdirAll(root, 0o700); err != nil {
		return nil, fmt.Errorf("create the root directory: %w", err)
	}
	lock, err := os.Open(root)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(lock.Fd()), unix.LOCK_EX|unix.LOCK_NB); err != nil {
		if errors.Is(err, unix.EWOULDBLOCK) {
			err = errors.New("it is in use by another criserver (stop that one, or choose another --root-directory)")
		}
		return nil, errors.Join(fmt.Errorf("lock %s: %w", root, err), lock.Close())
	}
	return lock, nil
}

// Root returns the root directory.
func (s *Store) Root() string { return s.root }

// Close releases the lock.
func (s *Store) Close() error { return s.lock.Close() }

// ReadNode reads the node's record, and needs no lock. A missing or damaged one reads as empty: the
// daemon can tell us again.
func ReadNode(root string) (*statev1.Node, error) {
	node := &statev1.Node{}
	err := read(filepath.Join(root, nodeFile), node)
	if errors.Is(err, errDamaged) {
		logrus.WithError(err).Warn("Ignoring the saved facts about the node")
	} else if !errors.Is(err, fs.ErrNotExist) {
		return node, err
	}
	return &statev1.Node{}, nil
}

// Holds reports whether a pod or a container with this key has a record. It needs no lock.
func Holds(root, key string) bool {
	return IsKey(key) && slices.ContainsFunc([]string{podsDir, containersDir}, func(kind string) bool {
		_, err := os.Lstat(filepath.Join(root, kind, key, recordFile))
		return err == nil
	})
}

// SaveNode replaces the node's record. It is synced, because kubelet needs it first after a power cut.
func (s *Store) SaveNode(node *statev1.Node) error {
	if err := write(filepath.Join(s.root, nodeFile), node, os.O_SYNC); err != nil {
		return err
	}
	return s.lock.Sync()
}

func read(path string, record proto.Message) error {
	data, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	if err := decode(data, record); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	return nil
}

func write(path string, record proto.Message, flags int) error {
	data, err := encode(record)
	if err != nil {
		return err
	}
	file, err := os.OpenFile(path+tempSuffix, os.O_WRONLY|os.O_CREATE|os.O_TRUNC|flags, 0o600)
	if err != nil {
		return fmt.Errorf("save state: %w", err)
	}
	_, err = file.Write(data)
	if err = errors.Join(err, file.Close()); err == nil {
		err = replace(file.Name(), path)
	}
	if err != nil {
		_ = os.Remove(file.Name())
		return fmt.Errorf("save state: %w", err)
	}
	return nil
}

// replace is a rename that frees the former file in the background. That can wait for the disk: for the file's own
// write, if that is still under way, and for the discard of its blocks.
func replace(from, path string) error {
	if former, err := unix.Open(path, unix.O_PATH|unix.O_CLOEXEC, 0); err == nil {
		defer func() { go unix.Close(former) }()
	}
	return os.Rename(from, path)
}
