// Package nsthread runs code in other namespaces without moving the rest of the process there.
package nsthread

import (
	"errors"
	"runtime"

	"golang.org/x/sys/unix"
)

// Run runs work on a thread that is then discarded, so work may change its namespaces. Go ends
// a thread whose goroutine returns while still locked to it.
//
// It is never the main thread, which Go cannot end and whose namespaces /proc/self shows.
func Run(work func() error) error {
	done := make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() == unix.Getpid() {
			// While this goroutine holds the main thread, the next one cannot get it.
			defer runtime.UnlockOSThread()
			done <- Run(work)
			return
		}
		done <- work()
	}()
	return <-done
}

// InNetwork runs work, which must leave the thread as it finds it, in the network namespace at path.
//
// It then brings the thread back for reuse, because a new thread for each pod would more than double
// the cost of reading its counters. A thread that cannot be brought back is discarded.
func InNetwork(path string, work func() error) error {
	return Run(func() error {
		err := Enter(path, unix.CLONE_NEWNET)
		if err == nil {
			err = work()
		}
		if Enter("/proc/self/ns/net", unix.CLONE_NEWNET) == nil {
			runtime.UnlockOSThread()
		}
		return err
	})
}

// Enter moves the thread into the namespace at path, whose kind is a CLONE_NEW flag. Call it only inside Run.
func Enter(path string, kind int) error {
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	return errors.Join(unix.Setns(fd, kind), unix.Close(fd))
}
