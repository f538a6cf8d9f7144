package errclass

import (
	"fmt"
	"runtime/debug"

	"github.com/sirupsen/logrus"
)

// Recover turns a panic into an error, when it is deferred. It is for a call's work on a goroutine of its
// own, which gRPC's recovery does not reach, so that a bug in one call does not end the server.
func Recover(err *error) {
	if cause := recover(); cause != nil {
		logrus.Errorf("panic: %v\n%s", cause, debug.Stack())
		*err = fmt.Errorf("criserver has a bug, see its log: %v", cause)
	}
}
