package containerd

// This file holds what differs for a task of a sandboxed runtime. Kata's sources are named by their paths
// in kata-containers/kata-containers, and gVisor's by those in google/gvisor.

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
	"time"

	"github.com/containerd/containerd/api/types/task"
	specs "github.com/opencontainers/runtime-spec/specs-go"
	"github.com/opencontainers/selinux/go-selinux"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/host/poll"
)

// outputFIFOs names the FIFO that feeds each spool. Kata's Rust shim cannot write to a file: it hands the
// descriptor to the hypervisor, which polls it (open_and_passfd in src/runtime-rs, container_manager/io/passfd_io.rs).
var outputFIFOs = map[string]string{stdoutSpool: "stdout.fifo", stderrSpool: "stderr.fifo"}

// copyOutput spools what the shim writes to outputFIFOs.
func (c *container) copyOutput(life context.Context) error {
	for spool, fifo := range outputFIFOs {
		if err := makeFIFO(c.path(fifo)); err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
		if err := c.copyToSpool(life, c.path(fifo), os.O_RDWR, spool); err != nil {
			return err
		}
	}
	return nil
}

// A heldInput keeps a container's stdin open between attaches. Kata's Go shim ends it with the FIFO's
// last writer (ioCopy in src/runtime/pkg/containerd-shim-v2/stream.go).
type heldInput struct {
	open context.Context
	// end closes our end of the FIFO, and that of each attach.
	end context.CancelFunc
}

// holdInput does nothing if the container has no stdin, or if the shim does not read it within limit.
func (c *container) holdInput(life context.Context, limit time.Duration) {
	var fifo *os.File
	var err error
	poll.Quick.For(life, limit, func() bool {
		fifo, err = openInput(life, c.path(stdinFIFO), 0)
		return !errors.Is(err, unix.ENXIO) || c.cached().exit != nil
	})
	if err != nil {
		return
	}
	held := &heldInput{}
	held.open, held.end = context.WithCancel(life)
	context.AfterFunc(held.open, func() { _ = fifo.Close() })
	if earlier := c.input.Swap(held); earlier != nil {
		earlier.end()
	}
}

// releaseInput must come before a request to close stdin. Kata's Go shim answers that, and every
// other request for the pod, only once the FIFO has no writer (CloseIO in its service.go).
func (c *container) releaseInput() {
	if held := c.input.Load(); held != nil {
		held.end()
	}
}

const (
	// exitCodePatience ends the wait for an exit code that will never come, as for a task whose sandbox
	// died between its create and its start.
	exitCodePatience = 30 * time.Second
	unknownCode      = 255
)

// process describes a container's task. A sandboxed runtime can say that a task has stopped before it
// knows how, and shows the code 0 meanwhile (state in gVisor's pkg/shim/v1/proc/init.go, and run_io_wait
// in Kata's container_manager/process.rs). Only a wait tells the real code then.
func (b *Backend) process(ctx context.Context, c *container, s *settings) (*task.Process, error) {
	process, err := b.api.Process(ctx, c.id, "")
	early := s.sandboxed && process.GetStatus() == task.Status_STOPPED && process.GetExitedAt().GetSeconds() <= 0
	if !early || c.cached().exit != nil {
		return process, err
	}
	waiting, cancel := context.WithTimeout(ctx, exitCodePatience)
	defer cancel()
	reply, err := b.api.Wait(waiting, c.id, "")
	switch {
	case err == nil:
		process.ExitStatus, process.ExitedAt = reply.GetExitStatus(), reply.GetExitedAt()
	case waiting.Err() != nil && ctx.Err() == nil:
		process.ExitStatus, process.ExitedAt = unknownCode, timestamppb.Now()
	default:
		return nil, err
	}
	return process, nil
}

// labelForVirtualMachine gives a Kata container the SELinux type that may use /dev/kvm, because Kata runs the
// hypervisor with the process's label (modifyProcessLabel in containerd's internal/cri/server/helpers_linux.go).
func labelForVirtualMachine(runtimeType string, spec *specs.Spec) (err error) {
	if !strings.Contains(runtimeType, "io.containerd.kata") {
		return nil
	}
	if spec.Process.SelinuxLabel, err = selinux.SetProcessKind(spec.Process.SelinuxLabel, selinux.ProcessKindKVM); err != nil {
		return fmt.Errorf("choose the SELinux label of a virtual machine: %w", err)
	}
	return nil
}

// execRefused recognises a shim's account of a command that could not be run. Kata's shims pass on that of
// the agent in the guest (do_init_child in src/agent/rustjail/src/container.rs).
func execRefused(reason string) bool {
	return strings.Contains(reason, backend.RuntimeExecFailed) || strings.Contains(reason, "the file ") && strings.Contains(reason, " was not found")
}
