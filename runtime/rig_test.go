package runtime

import (
	"cmp"
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sirupsen/logrus"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/image"
	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/backend/connection"
	"github.com/criserver/criserver/internal/backend/fake"
	"github.com/criserver/criserver/internal/host/stats"
	"github.com/criserver/criserver/internal/state"
	"github.com/criserver/criserver/metrics"
)

// The core's tests run a Service on a fake daemon and a fake node, with real records in a temporary
// directory. Each runs in a synctest bubble, where a sleep of a minute takes no time.

const (
	shellImage = "registry.example/shell:1"
	pauseImage = "registry.example/pause:1"
	// sleeper runs until it is told to stop, and then exits with 7. stubborn ignores SIGTERM.
	sleeper  = "trap 'exit 7' TERM; sleep 100000 & wait"
	stubborn = "sleep 100000"
)

// daemonRequests are the steps that go on in the daemon when their sender dies.
var daemonRequests = []string{"CreatePause", "Create", "StartTask", "Update", "Signal", "Release", "Remove", "Exec"}

var errCrashed = errors.New("the server has crashed")

func TestMain(m *testing.M) {
	logrus.SetLevel(logrus.PanicLevel)
	os.Exit(m.Run())
}

// A rig is a node: a daemon, a kernel and a disk, and the server that runs on them for now.
type rig struct {
	t       *testing.T
	daemon  *fake.Daemon
	node    *fakeNode
	options Options
	root    string
	// lullPatience, if set, replaces that of each new server.
	lullPatience time.Duration
	server       atomic.Pointer[server]
	// hook, if set, intercepts each step: every call of the server to the daemon, the node or its records.
	hook atomic.Pointer[fake.Intercept]
}

// A server is one run of criserver.
type server struct {
	*Service
	rig     *rig
	crashed atomic.Bool
	stop    context.CancelFunc
	// logs, oomWatches and primings count those that are open.
	logs, oomWatches, primings atomic.Int64
	// primedStarts counts the primings that ever began.
	primedStarts atomic.Int64
}

// onBoth runs a test once for each kind of daemon.
func onBoth(t *testing.T, test func(*testing.T, *rig)) {
	for _, kind := range fake.Kinds {
		t.Run(string(kind), func(t *testing.T) { on(t, kind, test) })
	}
}

// on runs a test with a server that is ready. At its end, every pod must be removable and leave nothing.
func on(t *testing.T, kind fake.Kind, test func(*testing.T, *rig)) {
	dir := t.TempDir()
	synctest.Test(t, func(t *testing.T) {
		r := &rig{t: t, daemon: fake.NewDaemon(kind), root: filepath.Join(dir, "root"), options: Options{RunDir: filepath.Join(dir, "run"), LatePause: true, PrimeCgroupLock: true}}
		r.node = newFakeNode(r.daemon)
		defer func() {
			r.daemon.SetFrozen(false)
			r.crash()
			r.daemon.Reboot()
			time.Sleep(time.Hour) // Every timer of the dead server runs out.
		}()
		_, err := r.daemon.NewBackend(nil).Pull(t.Context(), backend.Pull{Reference: shellImage})
		require.NoError(t, err)
		r.start()
		test(t, r)
		r.removeAll()
	})
}

// launch starts a server, with r.options, and does not wait for it.
func (r *rig) launch() {
	s, options := &server{rig: r}, r.options
	daemon := checkedBackend{r.daemon.NewBackend(s.step), s}
	options.Backend, options.Link, options.Stats, options.Metrics = daemon, connection.New(daemon.Traits()), stats.New(stats.Options{}), metrics.New()
	var err error
	options.Store, err = state.Open(r.root)
	require.NoError(r.t, err)
	options.Images, err = image.New(image.Options{Store: daemon, Link: options.Link, PauseImage: pauseImage})
	require.NoError(r.t, err)
	s.Service, err = newService(options, r.node.system(s, options.Store))
	require.NoError(r.t, err)
	s.starts.patience = cmp.Or(r.lullPatience, lullPatience)
	var ctx context.Context
	ctx, s.stop = context.WithCancel(context.Background())
	r.server.Store(s)
	go func() { assert.NoError(r.t, s.Run(ctx)) }()
}

// start launches a server and waits until it is ready.
func (r *rig) start() {
	r.launch()
	r.awaitReady()
}

func (r *rig) awaitReady() {
	synctest.Wait()
	for deadline := time.Now().Add(time.Minute); r.service().Ready() != nil; time.Sleep(reconnectEvery) {
		require.True(r.t, time.Now().Before(deadline), "the server is not ready: %v", r.service().Ready())
	}
}

// crash is SIGKILL: from now on no step of the server has any effect.
func (r *rig) crash() { r.server.Load().crash() }

func (s *server) crash() {
	if s != nil && !s.crashed.Swap(true) {
		s.stop()
		assert.NoError(s.rig.t, s.store.Close())
	}
}

func (r *rig) restart() {
	r.crash()
	synctest.Wait()
	r.start()
}

// reboot is a power cut, after which the server is not running.
func (r *rig) reboot() {
	r.crash()
	synctest.Wait()
	r.daemon.Reboot()
	r.node.reboot()
	require.NoError(r.t, os.RemoveAll(r.options.RunDir))
}

// settle lets every retry and every periodic check happen.
func (r *rig) settle() {
	time.Sleep(reconcileEvery + reconcileAgainAfter)
	synctest.Wait()
}

func (s *server) step(ctx context.Context, call string, do func() error) error {
	if s.crashed.Load() {
		return errCrashed
	}
	if hook := s.rig.hook.Load(); hook != nil {
		return (*hook)(ctx, call, func() error {
			if s.crashed.Load() && !slices.Contains(daemonRequests, call) {
				return errCrashed // It died while the hook held the step back.
			}
			return do()
		})
	}
	return do()
}

// intercept sets the hook, or clears it with nil.
func (r *rig) intercept(hook fake.Intercept) {
	if hook == nil {
		r.hook.Store(nil)
	} else {
		r.hook.Store(&hook)
	}
}

// failing makes each of these steps fail with err.
func (r *rig) failing(err error, calls ...string) {
	r.intercept(func(_ context.Context, call string, do func() error) error {
		if slices.Contains(calls, call) {
			return err
		}
		return do()
	})
}

// delaying makes each of these steps wait first, unless its context ends.
func (r *rig) delaying(delay time.Duration, calls ...string) {
	r.intercept(func(ctx context.Context, call string, do func() error) error {
		if slices.Contains(calls, call) {
			select {
			case <-time.After(delay):
			case <-ctx.Done():
				return ctx.Err()
			}
		}
		return do()
	})
}

func (r *rig) service() *Service { return r.server.Load().Service }
