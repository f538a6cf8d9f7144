package node

import (
	"errors"
	"fmt"
	"io"
	"os"

	"golang.org/x/sys/unix"
)

// Lock excludes every other move until it is closed or this process ends. It creates the directory, for root alone.
func Lock(directory string) (io.Closer, error) {
	if err := makeDirectory(directory); err != nil {
		return nil, err
	}
	if err := os.Chmod(directory, 0o700); err != nil {
		return nil, err
	}
	dir, err := os.Open(directory)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(dir.Fd()), unix.LOCK_EX|unix.LOCK_NB); err != nil {
		dir.Close()
		if errors.Is(err, unix.EWOULDBLOCK) {
			return nil, errors.New("another criserver migrate is changing this node (wait for it to end)")
		}
		return nil, fmt.Errorf("lock %s: %w", directory, err)
	}
	return dir, nil
}
