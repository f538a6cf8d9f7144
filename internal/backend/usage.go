package backend

import (
	"context"
	"time"
)

// SandboxMeter is an optional ability of a backend that can ask a sandboxed runtime what a container uses.
// The node's kernel sees only the sandbox as a whole.
type SandboxMeter interface {
	// Usage is for a running container.
	Usage(ctx context.Context, ref Ref) (Usage, error)
}

// Usage is what a sandbox says of one of its containers. What it does not count is zero.
type Usage struct {
	CPU time.Duration
	// Memory, InactiveFile and RSS are in bytes.
	Memory, InactiveFile, RSS uint64
	PageFaults, MajorFaults   uint64
	Threads                   uint64
}
