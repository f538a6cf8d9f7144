package containerdapi

import (
	"context"
	"errors"

	"github.com/containerd/errdefs"
	"github.com/containerd/ttrpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/criserver/criserver/internal/errclass"
)

// Failure says what was being done when the daemon returned err, and gives the error its class.
func Failure(doing string, err error) error {
	if err == nil {
		return nil
	}
	code := Code(err)
	if reply, direct := err.(interface{ GRPCStatus() *status.Status }); direct {
		err = errors.New(reply.GRPCStatus().Message())
	}
	return errclass.Class(code).Errorf("%s: %w", doing, err)
}

// Code reads the class of an error from a raw service or from containerd's client library.
func Code(err error) codes.Code {
	code := errclass.Code(err)
	switch {
	case code == codes.Canceled && errclass.Mentions(err, "client connection is closing"):
		return codes.Unavailable
	case code != codes.Unknown:
		return code
	case errdefs.IsUnavailable(err):
		return codes.Unavailable
	case errdefs.IsNotFound(err):
		return codes.NotFound
	case errdefs.IsAlreadyExists(err):
		return codes.AlreadyExists
	case errdefs.IsInvalidArgument(err):
		return codes.InvalidArgument
	case errdefs.IsNotImplemented(err):
		return codes.Unimplemented
	case errclass.Mentions(err, "no space left on device"):
		return codes.ResourceExhausted
	}
	return code
}

// IsNotFound reports whether the daemon does not have the object.
func IsNotFound(err error) bool { return Code(err) == codes.NotFound }

// IgnoreNotFound returns nil if the daemon does not have the object, and any other error unchanged.
func IgnoreNotFound(err error) error {
	if IsNotFound(err) {
		return nil
	}
	return err
}

// MetDepartingShim recognises a create whose shim exited under it. The task was not made.
func MetDepartingShim(err error) bool {
	return shimHungUp(err) || Code(err) != codes.Unavailable && errclass.Mentions(err, "dial unix", "write unix", "read unix")
}

// shimHungUp recognises a shim that closed its connection. The daemon passes on only the text.
func shimHungUp(err error) bool {
	return errclass.Mentions(err, ttrpc.ErrClosed.Error(), ttrpc.ErrServerClosed.Error())
}

// shimTimedOut recognises the daemon's own limit on a shim's answer, which it reports under several codes.
func shimTimedOut(err error) bool {
	return Code(err) == codes.DeadlineExceeded || errclass.Mentions(err, context.DeadlineExceeded.Error())
}

// RetrySnapshot runs a request that makes a snapshot, and runs it again if it met a stale directory.
//
// A snapshotter names a snapshot's directory before it commits that the number is taken (createSnapshot
// in containerd's plugins/snapshots/overlay/overlay.go). If containerd is killed in between, the next
// snapshot gets the same number and fails. That failure removes the directory.
func RetrySnapshot[T any](request func() (T, error)) (T, error) {
	answer, err := request()
	if errclass.Mentions(err, "failed to rename") {
		return request()
	}
	return answer, err
}
