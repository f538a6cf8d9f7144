package containerd

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"

	shimapi "github.com/containerd/containerd/api/runtime/task/v2"
	tasksapi "github.com/containerd/containerd/api/services/tasks/v1"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/containerd/ttrpc"

	"github.com/criserver/criserver/internal/host"
)

// A taskShim is what /proc shows of the process that serves a task. It is stored state. Its zero value is
// valid: callers then go through the daemon, which is slower and can lose an exit.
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
	stat, err := host.Stat(taskPID)
	if err != nil {
		return taskShim{}
	}
	proc := fmt.Sprint("/proc/", stat.PPID)
	found := taskShim{Outputs: map[string]shimOutput{}}
	// The shim's working directory is the bundle of the pod's first task, which is beside this task's.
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

// createInShim sends a create while the pod's shim cannot be replaced.
func (b *Backend) createInShim(ctx context.Context, podID string, request *tasksapi.CreateTaskRequest) (*tasksapi.CreateTaskResponse, error) {
	defer b.api.Shim(podID).GuardSocket(ctx)()
	return b.api.Tasks.Create(ctx, request)
}

// shimAddress reads where a bundle's shim listens, from the files that containerd reads when it restarts
// (restoreBootstrapParams in its core/runtime/v2/shim_manager.go).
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

// waitAtShim waits for the exit while the daemon is away. When containerd 1.7 or later starts, it deletes
// each task that has ended and keeps no exit status (loadShim in its core/runtime/v2/shim_load.go, from
// https://github.com/containerd/containerd/pull/6866). So the exit must be on our disk by then.
func (b *Backend) waitAtShim(ctx context.Context, c *container) bool {
	started := c.cached().task
	if started == nil {
		return false
	}
	reply, err := started.Shim.wait(ctx, b.options.Namespace, c.id)
	if err != nil {
		return false
	}
	c.recordExit(reply.GetExitStatus(), reply.GetExitedAt())
	c.saveExit()
	return true
}
