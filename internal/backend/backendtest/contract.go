package backendtest

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/state"
)

// Run runs each clause of the contract as a subtest, one after another.
func Run(t *testing.T, subject Subject) {
	for _, clause := range []struct {
		name string
		test func(*testing.T, *client)
	}{
		{"a created container is listed with its labels and has no process", createdContainer},
		{"a start reports the process that an inspect finds", startedContainer},
		{"an exit is reported with its code after all output", exitedContainer},
		{"a signal reaches the main process", signals},
		{"a failed start leaves no process", failedStart},
		{"an aborted start leaves no process", abortedStart},
		{"release and remove can be repeated", repeatedCleanup},
		{"remove finds a container by its key alone", removalByKey},
		{"an absent container is not found", absentContainer},
		{"an update is taken before and after the start", updates},
		{"a new backend takes up running and exited containers", restartedBackend},
		{"a daemon that is down is unavailable and keeps its containers", daemonDown},
		{"a command gives its output and code", commands},
		{"a command is killed at its deadline", commandDeadline},
		{"a command can be ended by its ID", commandEnded},
		{"attach gives the output from then on", attach},
		{"an image is found by each of its names until it is removed", imageNames},
		{"an image's layers have a size", imageLayers},
		{"an image's files can be read", imageFiles},
	} {
		t.Run(clause.name, func(t *testing.T) { clause.test(t, newClient(t, subject)) })
	}
}

func createdContainer(t *testing.T, c *client) {
	ref := c.create(sleeper)
	assert.True(t, state.IsKey(ref.ID))
	assert.Equal(t, c.Traits().JoinsByPath, ref.ID == ref.Key)
	created := c.inspect(ref)
	assert.Equal(t, backend.Created, created.Phase)
	assert.Zero(t, created.PID)
	assert.False(t, created.MayHaveRun)

	listed := c.listed(ref)
	require.NotNil(t, listed)
	assert.Equal(t, backend.Created, listed.Phase)
	assert.Subset(t, listed.Labels, map[string]string{backend.LabelKey: ref.Key, backend.LabelRole: backend.RoleContainer})
	group, err := c.Cgroup(c.ctx, ref)
	require.NoError(t, err)
	assert.Contains(t, group.Path, ref.ID)
	described, err := c.Describe(c.ctx, ref)
	require.NoError(t, err)
	assert.True(t, json.Valid(described))
	others, err := c.Strangers(c.ctx)
	require.NoError(t, err)
	assert.Empty(t, others, "our own containers are no strangers")
}

func startedContainer(t *testing.T, c *client) {
	ref := c.create(sleeper)
	var announced atomic.Int64
	started, err := c.StartTask(c.ctx, ref, func(pid int) { announced.Store(int64(pid)) })
	require.NoError(t, err)
	assert.Equal(t, backend.Running, started.Phase)
	assert.Positive(t, started.PID)
	assert.False(t, started.Sandboxed)
	assert.Contains(t, []int64{0, int64(started.PID)}, announced.Load(), "created is told this PID, or nothing")

	found := c.inspect(ref)
	assert.Equal(t, backend.Running, found.Phase)
	assert.Equal(t, started.PID, found.PID)
	assert.False(t, found.StartedAt.IsZero())
	c.eventually("it is listed as running", func() bool { return c.listed(ref).Phase == backend.Running })
	assert.Equal(t, started.PID, c.start(ref).PID, "a second start runs nothing")
}

func exitedContainer(t *testing.T, c *client) {
	ref := c.create(shell("echo to stdout; echo to stderr >&2; exit 3"))
	follower, logPath := c.follow(ref)
	c.start(ref)
	c.eventually("an event names the container", func() bool {
		_, heard := c.events.Load(ref.ID)
		return heard
	})
	exited := c.awaitExit(ref)
	assert.EqualValues(t, 3, exited.ExitCode)
	assert.Zero(t, exited.PID)
	assert.False(t, exited.OOMKilled)
	assert.False(t, exited.FinishedAt.Before(exited.StartedAt))
	assert.EqualValues(t, 3, c.inspect(ref).ExitCode, "the exit is kept until Release")

	require.NoError(t, follower.Finish(c.ctx))
	log, err := os.ReadFile(logPath)
	require.NoError(t, err)
	assert.Contains(t, string(log), "stdout F to stdout\n")
	assert.Contains(t, string(log), "stderr F to stderr\n")
}

func signals(t *testing.T, c *client) {
	for signal, code := range map[syscall.Signal]int32{syscall.SIGTERM: 7, syscall.SIGKILL: backend.KilledCode} {
		ref := c.runSleeper()
		require.NoError(t, c.Signal(c.ctx, ref, syscall.SIGUSR1))
		require.Equal(t, backend.Running, c.inspect(ref).Phase, "the main process ignores a signal that it does not handle")
		c.events.Delete(ref.ID)
		require.NoError(t, c.Signal(c.ctx, ref, signal))
		c.eventually("an event tells of the exit", func() bool {
			_, heard := c.events.Load(ref.ID)
			return heard
		})
		assert.Equal(t, code, c.awaitExit(ref).ExitCode)
		assert.NoError(t, c.Signal(c.ctx, ref, signal), "it has ended")
	}
}

func failedStart(t *testing.T, c *client) {
	ref := c.create([]string{"absent"})
	_, err := c.StartTask(c.ctx, ref, func(int) {})
	require.ErrorContains(t, err, "absent")
	require.NotErrorIs(t, err, errclass.Unavailable)
	assert.Equal(t, backend.Created, c.inspect(ref).Phase)
	assert.NoError(t, c.Release(c.ctx, ref))
}

func abortedStart(t *testing.T, c *client) {
	ref := c.create(sleeper)
	c.AbortStart(c.ctx, ref)
	require.Equal(t, backend.Running, c.start(ref).Phase, "an abort has no effect on a later start")
	c.AbortStart(c.ctx, ref)
	assert.EqualValues(t, backend.KilledCode, c.awaitExit(ref).ExitCode, "an abort kills a start that had just succeeded")
}

func repeatedCleanup(t *testing.T, c *client) {
	ref := c.create(shell("exit 0"))
	require.NoError(t, c.Release(c.ctx, ref))
	c.start(ref) // Release undoes a start, and another may follow.
	c.awaitExit(ref)
	for range 2 {
		require.NoError(t, c.Release(c.ctx, ref))
		assert.NotEqual(t, backend.Running, c.inspect(ref).Phase)
		assert.NotNil(t, c.listed(ref))
	}
	for range 2 {
		require.NoError(t, c.Remove(c.ctx, ref))
		assert.Nil(t, c.listed(ref))
	}
}

func removalByKey(t *testing.T, c *client) {
	created, running := c.create(sleeper), c.runSleeper()
	c.restart()
	for _, ref := range []backend.Ref{created, running} {
		require.NoError(t, c.Remove(c.ctx, backend.Ref{Key: ref.Key, Dir: ref.Dir}))
		assert.Nil(t, c.listed(ref))
	}
}

func absentContainer(t *testing.T, c *client) {
	key := state.NewKey()
	ref := backend.Ref{ID: key, Key: key, Dir: t.TempDir()}
	_, err := c.Inspect(c.ctx, ref)
	require.ErrorIs(t, err, errclass.NotFound)
	_, err = c.StartTask(c.ctx, ref, func(int) {})
	require.ErrorIs(t, err, errclass.NotFound)
	require.ErrorIs(t, c.Update(c.ctx, ref, &runtimeapi.LinuxContainerResources{}), errclass.NotFound)
	assert.NoError(t, errclass.NotFound.Ignore(c.Signal(c.ctx, ref, syscall.SIGKILL)))
	assert.NoError(t, errclass.NotFound.Ignore(c.Release(c.ctx, ref)))
	assert.NoError(t, c.Remove(c.ctx, ref))
}

func updates(t *testing.T, c *client) {
	ref := c.create(sleeper)
	for _, shares := range []int64{123, 456} {
		require.NoError(t, c.Update(c.ctx, ref, &runtimeapi.LinuxContainerResources{CpuShares: shares}))
		described, err := c.Describe(c.ctx, ref)
		require.NoError(t, err)
		assert.Regexp(t, fmt.Sprintf(`(?i)shares":%d\b`, shares), string(described))
		require.Equal(t, backend.Running, c.start(ref).Phase)
	}
}

func restartedBackend(t *testing.T, c *client) {
	running, ended, created := c.runSleeper(), c.runSleeper(), c.create(sleeper)
	pid := c.inspect(running).PID
	require.NoError(t, c.Signal(c.ctx, ended, syscall.SIGTERM))
	c.awaitExit(ended)

	c.restart()
	assert.Equal(t, pid, c.inspect(running).PID)
	assert.EqualValues(t, 7, c.inspect(ended).ExitCode)
	assert.Equal(t, backend.Running, c.start(created).Phase)
	require.NoError(t, c.Signal(c.ctx, running, syscall.SIGTERM))
	assert.EqualValues(t, 7, c.awaitExit(running).ExitCode)
}

func daemonDown(t *testing.T, c *client) {
	ref := c.runSleeper()
	pid := c.inspect(ref).PID
	c.subject.SetDown(t, true)
	select {
	case err := <-c.lost:
		require.Error(t, err)
	case <-time.After(patience):
		require.Fail(t, "the subscription has not ended")
	}
	assert.ErrorIs(t, c.Ping(c.ctx), errclass.Unavailable)
	_, err := c.Inspect(c.ctx, ref)
	assert.ErrorIs(t, err, errclass.Unavailable)
	_, err = c.List(c.ctx)
	assert.ErrorIs(t, err, errclass.Unavailable)
	assert.ErrorIs(t, c.Remove(c.ctx, backend.Ref{Key: ref.Key, Dir: ref.Dir}), errclass.Unavailable)

	c.subject.SetDown(t, false)
	c.connect()
	assert.Equal(t, pid, c.inspect(ref).PID)
}

func commands(t *testing.T, c *client) {
	ref := c.runSleeper()
	var stdout, stderr buffer
	var execID string
	code, err := c.Exec(c.ctx, ref, shell("echo out; echo err >&2; exit 4"), backend.Streams{Stdout: &stdout, Stderr: &stderr}, func(id string) { execID = id })
	require.NoError(t, err)
	assert.Equal(t, 4, code)
	assert.Equal(t, "out\n", stdout.String())
	assert.Equal(t, "err\n", stderr.String())
	assert.NotEmpty(t, execID)

	_, err = c.Exec(c.ctx, ref, []string{"absent"}, backend.Streams{}, func(string) {})
	var refusal backend.ExecRefused
	require.ErrorAs(t, err, &refusal)
	assert.Contains(t, refusal.Reason, "not found")

	require.NoError(t, c.Signal(c.ctx, ref, syscall.SIGKILL))
	c.awaitExit(ref)
	_, err = c.Exec(c.ctx, ref, shell("exit 0"), backend.Streams{}, func(string) {})
	assert.ErrorIs(t, err, errclass.WrongState)
}

func commandDeadline(t *testing.T, c *client) {
	ref := c.runSleeper()
	ctx, cancel := context.WithTimeout(c.ctx, 200*time.Millisecond)
	defer cancel()
	_, err := c.Exec(ctx, ref, shell(LongCommand), backend.Streams{}, func(string) {})
	require.ErrorIs(t, err, context.DeadlineExceeded)
	c.eventually("only the main process is left", func() bool { return c.subject.Commands(t, ref) == 0 })
	assert.Equal(t, backend.Running, c.inspect(ref).Phase)
}

func commandEnded(t *testing.T, c *client) {
	ref := c.runSleeper()
	var stdout buffer
	execID, code := make(chan string, 1), make(chan int, 1)
	go func() {
		exit, _ := c.Exec(c.ctx, ref, shell("echo begun; "+LongCommand), backend.Streams{Stdout: &stdout}, func(id string) { execID <- id })
		code <- exit
	}()
	c.eventually("the command has begun", func() bool { return stdout.String() != "" && c.subject.Commands(t, ref) > 0 })
	id := <-execID
	require.NoError(t, errclass.NotFound.Ignore(c.EndExec(c.ctx, ref, id)))
	assert.Equal(t, backend.KilledCode, <-code)
	assert.NoError(t, errclass.NotFound.Ignore(c.EndExec(c.ctx, ref, id)), "it has ended")
}

func attach(t *testing.T, c *client) {
	ref := c.create(shell(strings.Repeat("echo tick; sleep 0.1; ", 1200) + "exit 0"))
	follower, _ := c.follow(ref)
	c.start(ref)
	ctx, cancel := context.WithCancel(c.ctx)
	var stdout buffer
	ended := make(chan error)
	go func() { ended <- c.Attach(ctx, ref, backend.Streams{Stdout: &stdout}, follower.Tap) }()
	c.eventually("output arrives", func() bool { return strings.Contains(stdout.String(), "tick\n") })
	cancel()
	require.ErrorIs(t, <-ended, context.Canceled)
	assert.Equal(t, backend.Running, c.inspect(ref).Phase)
}

func imageNames(t *testing.T, c *client) {
	pulled, err := c.Pull(c.ctx, backend.Pull{Reference: c.subject.Image})
	require.NoError(t, err)
	assert.Positive(t, pulled.Size)
	require.Contains(t, pulled.RepoTags, c.subject.Image)
	require.NotEmpty(t, pulled.RepoDigests)
	for _, name := range []string{c.subject.Image, pulled.RepoDigests[0], pulled.ID, strings.TrimPrefix(pulled.ID, "sha256:")[:12]} {
		found, err := c.Image(c.ctx, name)
		require.NoError(t, err, name)
		assert.Equal(t, pulled.ID, found.ID, name)
	}
	all, err := c.Images(c.ctx)
	require.NoError(t, err)
	assert.True(t, slices.ContainsFunc(all, func(image *backend.Image) bool { return image.ID == pulled.ID }))

	for range 2 {
		require.NoError(t, c.RemoveImage(c.ctx, pulled.ID))
		_, err = c.Image(c.ctx, c.subject.Image)
		require.ErrorIs(t, err, errclass.NotFound)
	}
}

func imageLayers(t *testing.T, c *client) {
	pulled, err := c.Pull(c.ctx, backend.Pull{Reference: c.subject.Image})
	require.NoError(t, err)
	var bytes uint64
	for _, layer := range pulled.Layers {
		usage, err := c.LayerUsage(c.ctx, layer)
		require.NoError(t, err)
		bytes += usage.Bytes
	}
	assert.Positive(t, bytes)
	_, err = c.LayerUsage(c.ctx, "sha256:"+strings.Repeat("0", 64))
	require.ErrorIs(t, err, errclass.NotFound)
}

func imageFiles(t *testing.T, c *client) {
	image, err := images{c}.Resolve(c.ctx, c.subject.Image)
	require.NoError(t, err)
	accounts, err := c.Accounts(c.ctx, image)
	require.NoError(t, err)
	assert.Contains(t, string(accounts.Passwd), "root:x:0:0:")
	assert.Contains(t, string(accounts.Group), "root:x:0:")
	found := map[string]backend.Entry{}
	require.NoError(t, c.ReadLinks(c.ctx, image, func(read backend.Readlink) (err error) {
		if found["/etc"], err = read("/etc"); err == nil {
			found["/absent"], err = read("/absent")
		}
		return err
	}))
	assert.Equal(t, map[string]backend.Entry{"/etc": {Dir: true}, "/absent": {}}, found)
}
