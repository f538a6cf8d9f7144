package docker

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/docker/docker/api/types/container"
	"github.com/docker/docker/api/types/system"
	"github.com/docker/docker/api/types/versions"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
)

const patience = 30 * time.Second

// fakeDaemon injects what a real daemon cannot be made to do on demand.
type fakeDaemon struct {
	*http.ServeMux
	server *http.Server
	info   system.Info
}

func socketPath(t *testing.T) string {
	t.Helper()
	dir, err := os.MkdirTemp("", "docker") //nolint:usetesting // a test's own directory is too long for a socket
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, os.RemoveAll(dir)) })
	return filepath.Join(dir, "docker.sock")
}

// serveFake accepts API versions from oldest to newest. Routes are registered without the version.
func serveFake(t *testing.T, socket, oldest, newest string) *fakeDaemon {
	t.Helper()
	fake := &fakeDaemon{ServeMux: http.NewServeMux(), info: system.Info{
		ServerVersion:   "fake-" + newest,
		CgroupDriver:    backend.Cgroupfs,
		DockerRootDir:   "/data/docker",
		DefaultRuntime:  "runc",
		Runtimes:        map[string]system.RuntimeWithStatus{"runc": {Runtime: system.Runtime{Path: "runc"}}},
		SecurityOptions: []string{"name=seccomp,profile=builtin"},
		// Told of none, the backend would look for the machine's own.
		Containerd: &system.ContainerdInfo{Address: socket + ".absent"},
	}}
	fake.HandleFunc("/info", func(w http.ResponseWriter, _ *http.Request) { reply(w, http.StatusOK, fake.info) })
	fake.server = &http.Server{ReadHeaderTimeout: patience, Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Api-Version", newest)
		if r.URL.Path == "/_ping" {
			return
		}
		version, _, _ := strings.Cut(strings.TrimPrefix(r.URL.Path, "/v"), "/")
		if versions.LessThan(version, oldest) || versions.GreaterThan(version, newest) {
			refuse(w, http.StatusBadRequest, "client version "+version+" is not supported")
			return
		}
		http.StripPrefix("/v"+version, fake.ServeMux).ServeHTTP(w, r)
	})}
	listener, err := new(net.ListenConfig).Listen(t.Context(), "unix", socket)
	require.NoError(t, err)
	go func() { _ = fake.server.Serve(listener) }()
	t.Cleanup(func() { _ = fake.server.Close() })
	return fake
}

func reply[T any](w http.ResponseWriter, status int, body T) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body)
}

func refuse(w http.ResponseWriter, status int, message string) {
	reply(w, status, map[string]string{"message": message})
}

func newBackend(t *testing.T, socket string) *Backend {
	t.Helper()
	b, err := New(Options{Endpoint: "unix://" + socket, Owner: "/var/lib/test", CDISpecDirs: []string{t.TempDir()}})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, b.Close()) })
	return b
}

func connectFake(t *testing.T, version string) (*Backend, *fakeDaemon) {
	t.Helper()
	socket := socketPath(t)
	fake, b := serveFake(t, socket, "1.24", version), newBackend(t, socket)
	_, err := b.Connect(t.Context())
	require.NoError(t, err)
	return b, fake
}

func receive[T any](t *testing.T, from <-chan T) T {
	t.Helper()
	select {
	case value := <-from:
		return value
	case <-time.After(patience):
		require.FailNow(t, "nothing arrived")
		panic("unreachable")
	}
}

func TestOnlyLocalSocketsAreAccepted(t *testing.T) {
	for _, endpoint := range []string{"tcp://127.0.0.1:2375", "ssh://node", "docker.sock", "unix://docker.sock"} {
		_, err := New(Options{Endpoint: endpoint, Owner: "test"})
		require.ErrorIs(t, err, errclass.Invalid, endpoint)
		assert.ErrorContains(t, err, endpoint)
	}
}

func TestVersionIsNegotiatedOnEachConnect(t *testing.T) {
	socket := socketPath(t)
	b := newBackend(t, socket)
	_, err := b.List(t.Context())
	require.ErrorIs(t, err, errclass.Unavailable)
	_, err = b.Connect(t.Context())
	require.ErrorIs(t, err, errclass.Unavailable)

	for _, daemon := range []struct{ oldest, newest, agreed string }{
		{"1.44", "1.55", "1.51"},
		{"1.12", "1.41", "1.41"},
		{"1.44", "1.47", "1.47"},
	} {
		fake := serveFake(t, socket, daemon.oldest, daemon.newest)
		fake.HandleFunc("/containers/json", func(w http.ResponseWriter, _ *http.Request) {
			reply(w, http.StatusOK, []container.Summary{
				{ID: "a", Names: []string{"/k8s_a"}, State: container.StatePaused, Labels: map[string]string{backend.LabelOwner: "/var/lib/test"}},
				{ID: "b", Names: []string{"/k8s_b"}, Labels: map[string]string{backend.LabelOwner: "/var/lib/another", labelType: "container"}},
			})
		})
		facts, err := b.Connect(t.Context())
		require.NoError(t, err)
		assert.Equal(t, daemon.agreed, facts.APIVersion)
		listed, err := b.List(t.Context())
		require.NoError(t, err)
		require.Len(t, listed, 1)
		assert.Equal(t, backend.Running, listed[0].Phase)

		require.NoError(t, fake.server.Close())
		require.ErrorIs(t, b.Ping(t.Context()), errclass.Unavailable)
		_, err = b.List(t.Context())
		require.ErrorIs(t, err, errclass.Unavailable)
	}
}

func TestDaemonOutsideOurVersionsIsExplained(t *testing.T) {
	for _, daemon := range []struct{ oldest, newest, says string }{
		{"1.12", "1.40", "Docker 20.10"},
		{"1.70", "1.80", "1.51"},
	} {
		socket := socketPath(t)
		serveFake(t, socket, daemon.oldest, daemon.newest)
		_, err := newBackend(t, socket).Connect(t.Context())
		require.ErrorIs(t, err, errclass.Unavailable)
		assert.ErrorContains(t, err, daemon.says)
	}
}

func TestListThatIsCutShortIsAnError(t *testing.T) {
	b, fake := connectFake(t, "1.44")
	fake.HandleFunc("/containers/json", func(w http.ResponseWriter, _ *http.Request) {
		_, _ = fmt.Fprint(w, `[{"Id":"a"},`)
	})
	_, err := b.List(t.Context())
	assert.ErrorIs(t, err, errclass.Unavailable)
}

func TestWatchEndsWithTheDaemon(t *testing.T) {
	b, fake := connectFake(t, "1.44")
	fake.HandleFunc("/events", func(w http.ResponseWriter, r *http.Request) {
		assert.NotEmpty(t, r.FormValue("since"))
		assert.Contains(t, r.FormValue("filters"), labelType, "an adopted container has no owner label")
		_, _ = fmt.Fprintln(w, `{"Type":"container","Action":"die","Actor":{"ID":"a"}}`)
		assert.NoError(t, http.NewResponseController(w).Flush())
		<-r.Context().Done()
	})
	hints := make(chan string, 1)
	ended, err := b.Watch(t.Context(), func(id string) { hints <- id })
	require.NoError(t, err)
	assert.Equal(t, "a", receive(t, hints))
	require.NoError(t, fake.server.Close())
	assert.ErrorIs(t, receive(t, ended), errclass.Unavailable)
}

func TestCreateThatOutlastsItsCallerIsUndone(t *testing.T) {
	b, fake := connectFake(t, "1.44")
	ctx, cancel := context.WithCancel(t.Context())
	proceed, removed := make(chan struct{}), make(chan string, 1)
	fake.HandleFunc("POST /containers/create", func(w http.ResponseWriter, _ *http.Request) {
		cancel()
		<-proceed
		reply(w, http.StatusCreated, container.CreateResponse{ID: "late"})
	})
	fake.HandleFunc("DELETE /containers/{id}", func(_ http.ResponseWriter, r *http.Request) { removed <- r.PathValue("id") })
	_, err := b.Create(ctx, testContainer(t))
	require.ErrorIs(t, err, context.Canceled)
	close(proceed)
	assert.Equal(t, "late", receive(t, removed))
}

func TestExecReturnsFromAFrozenDaemon(t *testing.T) {
	b, fake := connectFake(t, "1.44")
	ctx, cancel := context.WithCancel(t.Context())
	fake.HandleFunc("POST /containers/a/exec", func(w http.ResponseWriter, _ *http.Request) {
		reply(w, http.StatusCreated, container.ExecCreateResponse{ID: "e"})
	})
	fake.HandleFunc("POST /exec/e/start", func(http.ResponseWriter, *http.Request) {
		cancel()
		<-t.Context().Done()
	})
	_, err := b.Exec(ctx, backend.Ref{ID: "a"}, []string{"true"}, backend.Streams{}, func(string) {})
	assert.ErrorIs(t, err, context.Canceled)
}

func TestExecCutOffByTheDaemonsDeathIsNoSuccess(t *testing.T) {
	b, fake := connectFake(t, "1.44")
	fake.HandleFunc("POST /containers/a/exec", func(w http.ResponseWriter, _ *http.Request) {
		reply(w, http.StatusCreated, container.ExecCreateResponse{ID: "e"})
	})
	fake.HandleFunc("POST /exec/e/start", func(w http.ResponseWriter, _ *http.Request) {
		conn, _, err := http.NewResponseController(w).Hijack()
		if assert.NoError(t, err) {
			_, _ = fmt.Fprint(conn, "HTTP/1.1 101 UPGRADED\r\nConnection: Upgrade\r\nUpgrade: tcp\r\n\r\n\x01\x00\x00\x00\x00\x00\x00\x09half")
			_ = fake.server.Close()
			_ = conn.Close()
		}
	})
	_, err := b.Exec(t.Context(), backend.Ref{ID: "a"}, []string{"cat"}, backend.Streams{}, func(string) {})
	assert.ErrorIs(t, err, errclass.Unavailable)
}

func TestRemoveWaitsForARemovalUnderWay(t *testing.T) {
	b, fake := connectFake(t, "1.44")
	fake.HandleFunc("DELETE /containers/a", func(w http.ResponseWriter, _ *http.Request) {
		refuse(w, http.StatusConflict, "removal of container a is already in progress")
	})
	fake.HandleFunc("POST /containers/a/wait", func(w http.ResponseWriter, _ *http.Request) {
		reply(w, http.StatusOK, container.WaitResponse{Error: &container.WaitExitError{Message: "device or resource busy"}})
	})
	require.ErrorContains(t, b.Remove(t.Context(), backend.Ref{ID: "a"}), "busy")
}

func TestDaemonErrorsGetTheirClass(t *testing.T) {
	for _, fault := range []struct {
		status  int
		message string
		want    codes.Code
	}{
		{http.StatusNotFound, "No such container: a", codes.NotFound},
		{http.StatusNotFound, "No such container: pause", codes.FailedPrecondition},
		{http.StatusBadRequest, "executable file not found", codes.InvalidArgument},
		{http.StatusInternalServerError, "write config: no space left on device", codes.ResourceExhausted},
		{http.StatusInternalServerError, "OCI runtime create failed: unshare: Invalid argument", codes.Unimplemented},
		{http.StatusInternalServerError, "something else", codes.Unknown},
	} {
		b, fake := connectFake(t, "1.44")
		fake.HandleFunc("POST /containers/a/start", func(w http.ResponseWriter, _ *http.Request) { refuse(w, fault.status, fault.message) })
		_, err := b.StartTask(t.Context(), backend.Ref{ID: "a"}, func(int) {})
		require.ErrorContains(t, err, fault.message)
		assert.Equal(t, fault.want, errclass.Code(err), fault.message)
	}
}

func TestSpoolIsFoundWithoutTheDaemon(t *testing.T) {
	b, fake := connectFake(t, "1.44")
	fake.HandleFunc("POST /containers/create", func(w http.ResponseWriter, _ *http.Request) {
		reply(w, http.StatusCreated, container.CreateResponse{ID: "a"})
	})
	c := testContainer(t)
	id, err := b.Create(t.Context(), c)
	require.NoError(t, err)
	restarted := newBackend(t, socketPath(t))
	assert.Equal(t, "/data/docker/containers/a/a-json.log", restarted.Spool(backend.Ref{ID: id, Dir: c.Ref.Dir}).JSONFile)
}
