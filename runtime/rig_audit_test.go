package runtime

import (
	"bytes"
	"context"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/backend/fake"
	"github.com/criserver/criserver/proto/statev1"
)

// checkedBackend fails the test if the core asks for a side effect whose intent is not on disk.
type checkedBackend struct {
	*fake.Backend
	server *server
}

func (b checkedBackend) CreatePause(ctx context.Context, pause *backend.Pause) (string, error) {
	b.server.assertSaved("the pause container", func(record *statev1.Pod) bool { return record.GetKey() == pause.Ref.Key && record.GetHasPause() })
	return b.Backend.CreatePause(ctx, pause)
}

func (b checkedBackend) Create(ctx context.Context, request *backend.Container) (string, error) {
	b.server.assertContainerSaved("the container", request.Ref, func(*statev1.Container) bool { return true })
	return b.Backend.Create(ctx, request)
}

func (b checkedBackend) StartTask(ctx context.Context, ref backend.Ref, created func(int)) (backend.State, error) {
	if ref.Dir == b.server.store.Containers.Dir(ref.Key) {
		b.server.assertContainerSaved("the start", ref, func(record *statev1.Container) bool { return record.GetPhase() == statev1.Container_STARTING })
	}
	return b.Backend.StartTask(ctx, ref, created)
}

// savedRecord reads one record from disk. It does not use Load, which tidies up after a crash.
func savedRecord[R proto.Message](dir string, record R) (_ R, found bool) {
	data, err := os.ReadFile(filepath.Join(dir, "record"))
	_, body, _ := bytes.Cut(data, []byte("\n"))
	return record, err == nil && proto.Unmarshal(body, record) == nil
}

func (s *server) assertSaved(what string, names func(*statev1.Pod) bool) {
	found := slices.ContainsFunc(namesIn(s.store.Pods.Dir("")), func(key string) bool {
		record, found := savedRecord(s.store.Pods.Dir(key), &statev1.Pod{})
		return found && names(record)
	})
	assert.True(s.rig.t, found || s.crashed.Load(), "%s is not on disk before its side effect", what)
}

func (s *server) assertContainerSaved(what string, ref backend.Ref, names func(*statev1.Container) bool) {
	record, found := savedRecord(ref.Dir, &statev1.Container{})
	assert.True(s.rig.t, found && names(record) || s.crashed.Load(), "%s is not on disk before its side effect", what)
}

// auditRecords checks that a crash now would lose nothing that the server shows.
func (r *rig) auditRecords() {
	r.t.Helper()
	s := r.server.Load()
	for _, p := range s.pods.WithPrefix("") {
		saved, _ := savedRecord(s.store.Pods.Dir(p.Key()), &statev1.Pod{})
		assert.True(r.t, proto.Equal(saved, p.View().Pod), "the pod on disk is\n%v\nand in memory\n%v", saved, p.View().Pod)
	}
	for _, c := range s.containers.WithPrefix("") {
		saved, _ := savedRecord(s.store.Containers.Dir(c.Key()), &statev1.Container{})
		assert.True(r.t, proto.Equal(saved, c.View().Container), "the container on disk is\n%v\nand in memory\n%v", saved, c.View().Container)
	}
}

// audit checks a node that has settled: what the server lists is true, is on disk, and is all that there is.
func (r *rig) audit() {
	r.t.Helper()
	r.auditRecords()
	s, inDaemon := r.server.Load(), r.daemon.Containers()
	var mounts, runDirs, podKeys, containerKeys []string
	leases := map[string]string{}
	require.Len(r.t, s.pods.All(), len(r.pods()), "a pod is hidden")
	for _, p := range s.pods.All() {
		v := p.View()
		podKeys = append(podKeys, p.Key())
		require.Contains(r.t, []statev1.Pod_Phase{statev1.Pod_READY, statev1.Pod_BROKEN, statev1.Pod_STOPPED}, v.GetPhase())
		if v.GetPhase() == statev1.Pod_STOPPED {
			delete(inDaemon, v.GetPauseId()) // cri-dockerd keeps a pause container until the pod's removal.
			assert.Empty(r.t, v.GetIps())
			assert.False(r.t, slices.ContainsFunc(p.containers(), func(c *container) bool { return c.View().live() }), "a stopped pod has a process")
			continue
		}
		mounts, runDirs = append(mounts, pathsOf(v.paths())...), append(runDirs, p.Key())
		if v.GetShmPath() != "" {
			mounts = append(mounts, v.GetShmPath())
		}
		if v.paths().Net != "" {
			leases[v.GetId()] = v.status.GetNetwork().GetIp()
		}
		if v.GetPausePid() != 0 && (v.GetPhase() == statev1.Pod_READY || !v.GetPauseOptional()) {
			assert.Equal(r.t, v.GetPhase() == statev1.Pod_READY, inDaemon[v.GetPauseId()].State.Phase == backend.Running, "a pod is ready while its pause container runs")
		}
		// Half of a pause container may stay while the record names it. Its next use, or the pod's stop, removes it.
		maps.DeleteFunc(inDaemon, func(_ string, c fake.Container) bool {
			return v.GetHasPause() && (c.Labels[backend.LabelKey] == p.Key() || v.GetAdopted() && c.ID == p.Key())
		})
	}

	var live int64
	require.Len(r.t, s.containers.All(), len(r.containers()), "a container is hidden")
	for _, c := range s.containers.All() {
		v := c.View()
		containerKeys = append(containerKeys, c.Key())
		r.auditContainer(v, inDaemon)
		delete(inDaemon, v.GetId())
		if v.running() {
			live++
			assert.NotNil(r.t, c.log.Load(), "a running container's log is not followed")
		}
	}

	assert.Empty(r.t, inDaemon, "the daemon has containers that are not listed")
	assert.Equal(r.t, live, s.oomWatches.Load(), "OOM watches")
	assert.Zero(r.t, s.primings.Load(), "primings of the cgroup lock")
	assert.ElementsMatch(r.t, podKeys, namesIn(filepath.Join(r.root, "pods")), "pod directories")
	assert.ElementsMatch(r.t, containerKeys, namesIn(filepath.Join(r.root, "containers")), "container directories")
	assert.ElementsMatch(r.t, runDirs, namesIn(r.options.RunDir), "run directories")
	r.node.with(func() {
		assert.Equal(r.t, leases, r.node.leases, "addresses")
		assert.ElementsMatch(r.t, mounts, slices.Collect(maps.Keys(r.node.mounts)), "mounts")
	})
}

func (r *rig) auditContainer(v *containerView, inDaemon map[string]fake.Container) {
	r.t.Helper()
	truth, found := inDaemon[v.GetId()]
	require.True(r.t, found, "the daemon lacks a listed container")
	assert.False(r.t, v.BeingRemoved(), "a removal is unfinished")
	assert.False(r.t, v.GetLogUnfinished(), "a log is unfinished")
	assert.LessOrEqual(r.t, truth.Runs, 1, "a command ran twice")
	assert.Zero(r.t, truth.Execs, "a command is left running")
	switch v.GetPhase() {
	case statev1.Container_CREATED:
		assert.Zero(r.t, truth.Runs, "a container that has run is listed as created")
	case statev1.Container_RUNNING:
		assert.Equal(r.t, backend.Running, truth.State.Phase)
		assert.EqualValues(r.t, truth.State.PID, v.GetPid())
	case statev1.Container_EXITED:
		assert.NotEqual(r.t, backend.Running, truth.State.Phase)
		assert.True(r.t, truth.Released || truth.State.Phase != backend.Exited, "an exit is not released")
		if v.GetReason() != "StartError" {
			assert.Equal(r.t, truth.ExitCode, v.GetExitCode())
		}
		return
	default:
		assert.Fail(r.t, "a container is still "+v.GetPhase().String())
	}
	assert.True(r.t, proto.Equal(truth.Resources, v.GetResources()), "the limits in force are %v, and the status has %v", truth.Resources, v.GetResources())
}

func namesIn(dir string) (names []string) {
	entries, _ := os.ReadDir(dir) // The run directory is absent until the first pod.
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names
}

// removeAll checks that every pod can be removed, and that nothing is left then.
func (r *rig) removeAll() {
	r.intercept(nil)
	for _, p := range r.pods() {
		require.NoError(r.t, r.tryRemovePod(r.t.Context(), p.GetId()))
	}
	synctest.Wait()
	require.Empty(r.t, r.pods())
	r.audit()
	assert.Zero(r.t, r.server.Load().logs.Load(), "open logs")
}
