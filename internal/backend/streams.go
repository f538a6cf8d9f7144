package backend

import (
	"context"
	"io"
)

// Streams are the ends of an exec or attach. A nil stream was not asked for.
type Streams struct {
	Stdin  io.Reader
	Stdout io.Writer
	Stderr io.Writer
	TTY    bool
	Resize <-chan TerminalSize
}

// RuntimeExecFailed is how a shim begins its account of a command that the OCI runtime did not start
// (start in containerd's cmd/containerd-shim-runc-v2/process/exec.go).
const RuntimeExecFailed = "OCI runtime exec failed"

// ExecRefused is the error of a command that the OCI runtime did not start.
type ExecRefused struct{ Reason string }

func (e ExecRefused) Error() string { return "the command did not start: " + e.Reason }

// TerminalSize is a terminal's size in characters.
type TerminalSize struct{ Width, Height uint16 }

// Tap starts copying a container's raw output, from now on, to the writers that are not nil. The
// channel gets one result, when the container has ended and all is copied, or when ctx ends.
type Tap func(ctx context.Context, stdout, stderr io.Writer) <-chan error
