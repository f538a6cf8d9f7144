package containerd

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"time"

	shimapi "github.com/containerd/containerd/api/runtime/task/v2"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/containerd/ttrpc"
	"golang.org/x/sys/unix"
)

// A taskShim is what /proc shows of the process that serves a task. It is stored state. Everything
// here is a shortcut or a safety net: the zero value sends callers the long way, through the daemon.
type taskShim struct {
	Socket string `json:"socket,omitempty"`
	// Version is that of the task API that it serves.
	Version int `json:"version,omitempty"`
	// Outputs are by the name of the spool file or FIFO that it writes.
	Outputs map[string]shimOutput `json:"outputs,omitempty"`
}

// A shimOutput is one stream that a shim copies, from the container's pipe to our file.
type shimOutput struct {
	Pipe descriptor `json:"pipe,omitzero"`
	File descriptor `json:"file"`
}

// A descriptor is a link in /proc/PID/fd, and where it led.
type descriptor struct {
	Path   string `json:"path"`
	Target string `json:"target"`
}

func (d descriptor) open() bool {
	target, err := os.Readlink(d.Path)
	return err == nil && target == d.Target
}

// findShim looks at the parent of a created task.
func findShim(taskPID int, c *container) taskShim {
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", taskPID))
	if err != nil {
		return taskShim{}
	}
	// The state and the parent follow the command's name, which may hold anything.
	fields := strings.Fields(string(stat[bytes.LastIndexByte(stat, ')')+1:]))
	if len(fields) < 2 {
		return taskShim{}
	}
	proc := "/proc/" + fields[1]
	found := taskShim{Outputs: map[string]shimOutput{}}
	// It works in the bundle of the pod's first task, which is beside this one's.
	if first, err := os.Readlink(proc + "/cwd"); err == nil {
		found.Socket, found.Version = shimAddress(filepath.Join(filepath.Dir(first), c.id))
	}
	dir, err := filepath.EvalSymlinks(c.dir)
	if err != nil {
		return found
	}
	held := map[string]descriptor{}
	entries, _ := os.ReadDir(proc + "/fd")
	for _, entry := range entries {
		link := proc + "/fd/" + entry.Name()
		if target, err := os.Readlink(link); err == nil {
			held[target] = descriptor{link, target}
		}
	}
	for name, stream := range map[string]int{stdoutSpool: 1, stderrSpool: 2, terminalFIFO: 1} {
		if file, writes := held[filepath.Join(dir, name)]; writes {
			output := shimOutput{File: file}
			if pipe, _ := os.Readlink(fmt.Sprintf("/proc/%d/fd/%d", taskPID, stream)); strings.HasPrefix(pipe, "pipe:") {
				output.Pipe = held[pipe]
			}
			found.Outputs[name] = output
		}
	}
	return found
}

// shimAddress reads where a bundle's shim listens, as containerd does when it restarts.
func shimAddress(bundle string) (socket string, version int) {
	var bootstrap struct {
		Version int    `json:"version"`
		Address string `json:"address"`
	}
	encoded, err := os.ReadFile(filepath.Join(bundle, "bootstrap.json"))
	if err != nil || json.Unmarshal(encoded, &bootstrap) != nil {
		address, _ := os.ReadFile(filepath.Join(bundle, "address"))
		bootstrap.Address = string(address)
	}
	return strings.TrimPrefix(bootstrap.Address, "unix://"), max(bootstrap.Version, 2)
}

// hasWriter reports whether any process can still write to a stream, or whether that is not known.
func (o shimOutput) hasWriter() bool {
	pipe, err := unix.Open(o.Pipe.Path, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return true
	}
	defer unix.Close(pipe)
	state := []unix.PollFd{{Fd: int32(pipe)}}
	_, _ = unix.Poll(state, 0)
	return state[0].Revents&unix.POLLHUP == 0
}

// finishingOutput reports whether the shim is copying the last of some stream, and of none that could go on.
func (s taskShim) finishingOutput() (finishing bool) {
	for _, output := range s.Outputs {
		if output.File.open() {
			if !output.Pipe.open() || output.hasWriter() {
				return false
			}
			finishing = true
		}
	}
	return finishing
}

// awaitOutput reports whether the shim has closed an ended task's outputs. It waits for as long as
// the shim is only behind, but briefly where a process outside the container may hold a stream open.
// It also waits while the task cannot be deleted, since that is the only other way to see the output's end.
func (s taskShim) awaitOutput(ctx context.Context, mayDelete func() bool) bool {
	const patience = 250 * time.Millisecond
	if len(s.Outputs) == 0 {
		return false
	}
	return poll(ctx, patience, s.closedOutput) ||
		waitFor(ctx, func() bool { return s.closedOutput() || !s.finishingOutput() && mayDelete() }) == nil && s.closedOutput()
}

// closedOutput reports whether the shim has closed all of Outputs.
func (s taskShim) closedOutput() bool {
	for _, output := range s.Outputs {
		if output.File.open() {
			return false
		}
	}
	return true
}

// wait waits for a task's exit at its shim.
func (s taskShim) wait(ctx context.Context, namespace, id string) (*shimapi.WaitResponse, error) {
	if s.Socket == "" {
		return nil, errors.New("the shim's socket is not known")
	}
	conn, err := new(net.Dialer).DialContext(ctx, "unix", s.Socket)
	if err != nil {
		return nil, err
	}
	client := ttrpc.NewClient(conn)
	defer client.Close()
	// The messages of this call are the same in every version.
	var reply shimapi.WaitResponse
	service := fmt.Sprintf("containerd.task.v%d.Task", s.Version)
	return &reply, client.Call(namespaces.WithNamespace(ctx, namespace), service, "Wait", &shimapi.WaitRequest{ID: id}, &reply)
}

// shimHungUp goes by the text, which is all that the daemon passes on.
func shimHungUp(err error) bool {
	return strings.Contains(err.Error(), ttrpc.ErrClosed.Error()) || strings.Contains(err.Error(), ttrpc.ErrServerClosed.Error())
}
