// Package errclass sorts errors into the few classes that callers act on, and maps them to gRPC codes.
package errclass

import (
	"context"
	"errors"
	"fmt"
	"syscall"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// Class is a kind of error. Test for one with errors.Is.
type Class codes.Code

// The classes, each with the gRPC code that a client sees.
const (
	// NotFound means that the named object does not exist.
	NotFound = Class(codes.NotFound)
	// Exists means that the name is taken.
	Exists = Class(codes.AlreadyExists)
	// Invalid means that the request is wrong on any node.
	Invalid = Class(codes.InvalidArgument)
	// Unsupported means that the request is sound, but this daemon or kernel cannot honour it.
	Unsupported = Class(codes.Unimplemented)
	// Unavailable means that the daemon is away, and a retry may work.
	Unavailable = Class(codes.Unavailable)
	// WrongState means that the object or the node is not in a state that allows the call.
	WrongState = Class(codes.FailedPrecondition)
	// Exhausted means that a stated limit was reached.
	Exhausted = Class(codes.ResourceExhausted)
	// Unauthenticated means that a registry wants a login, or did not accept the one that it got.
	Unauthenticated = Class(codes.Unauthenticated)
	// Denied means that a registry forbids the pull.
	Denied = Class(codes.PermissionDenied)
	// Timeout means that the work outlasted its deadline.
	Timeout = Class(codes.DeadlineExceeded)
)

func (c Class) Error() string { return codes.Code(c).String() }

// Errorf formats an error of this class. The class adds nothing to its text.
func (c Class) Errorf(format string, args ...any) error {
	return classified{fmt.Errorf(format, args...), c}
}

// Wrap puts err in this class, in place of any that it had.
func (c Class) Wrap(err error) error {
	if err == nil {
		return nil
	}
	return classified{err, c}
}

// Ignore returns nil for an error of this class, and any other error unchanged.
func (c Class) Ignore(err error) error {
	if err != nil && Code(err) == codes.Code(c) {
		return nil
	}
	return err
}

type classified struct {
	error
	class Class
}

func (e classified) Unwrap() error        { return e.error }
func (e classified) Is(target error) bool { return target == e.class }

// Code returns the gRPC code for err. The outermost class wins.
func Code(err error) codes.Code {
	if known, ok := errors.AsType[classified](err); ok {
		return codes.Code(known.class)
	}
	switch {
	case errors.Is(err, context.DeadlineExceeded):
		return codes.DeadlineExceeded
	case errors.Is(err, context.Canceled):
		return codes.Canceled
	case errors.Is(err, syscall.ENOSPC), errors.Is(err, syscall.EDQUOT):
		return codes.ResourceExhausted
	}
	return status.Code(err)
}
