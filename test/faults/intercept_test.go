package faults

import (
	"context"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/test/testbed"
)

// A step is one request of the server to the daemon or to a CNI plugin. A hook sees it twice:
// before it is passed on, and when it is done but not yet answered.
type step struct {
	// Name is such as "POST /containers/ID/start", "Tasks/Start" or "bridge ADD".
	Name string
	// Text holds the whole request, IDs and names included.
	Text string
	Done bool
}

func (s step) String() string {
	if s.Done {
		return "after " + s.Name
	}
	return "before " + s.Name
}

// A hook holds a step by blocking, and fails it by returning an error.
type hook func(step) error

// interceptor stands between the server and both the daemon and the CNI plugins.
type interceptor struct {
	n     node
	flags []string
	hook  atomic.Pointer[hook]
	// subscriptions holds a *context.CancelFunc for each stream of events.
	subscriptions sync.Map
}

// intercept restarts the server behind an interceptor.
func (n node) intercept() *interceptor {
	n.t.Helper()
	// A test's own directory has too long a name for a socket.
	dir, err := os.MkdirTemp("", "intercept")
	require.NoError(n.t, err)
	n.t.Cleanup(func() { _ = os.RemoveAll(dir) })

	i := &interceptor{n: n}
	socket := filepath.Join(dir, "daemon.sock")
	if testbed.IsDocker() {
		i.proxyDocker(n.listen(socket))
	} else {
		i.proxyContainerd(n.listen(socket))
	}
	i.wrapPlugins(dir)
	i.flags = []string{fmt.Sprintf("--%s-endpoint=unix://%s", testbed.Backend(), socket), "--cni-bin-dir=" + dir}
	i.restartServer()
	return i
}

func (i *interceptor) restartServer(flags ...string) {
	i.n.t.Helper()
	i.n.Server.Reconfigure(append(flags, i.flags...)...)
}

func (n node) listen(socket string) net.Listener {
	listener, err := new(net.ListenConfig).Listen(n.ctx(), "unix", socket)
	require.NoError(n.t, err)
	return listener
}

// set replaces the hook. It is lifted at the end of the test, before the pods made so far are removed.
func (i *interceptor) set(h hook) {
	i.hook.Store(&h)
	i.n.t.Cleanup(i.lift)
}

// subscription returns the context of a stream of events, which cutEvents ends.
func (i *interceptor) subscription(ctx context.Context) context.Context {
	ctx, cancel := context.WithCancel(ctx)
	i.subscriptions.Store(&cancel, nil)
	return ctx
}

// cutEvents ends the streams of events, and nothing else. It returns once the server has subscribed again.
func (i *interceptor) cutEvents() {
	const reconnects = "criserver_daemon_reconnects_total"
	before := i.n.metrics()[reconnects]
	for cancel := range i.subscriptions.Range {
		(*cancel.(*context.CancelFunc))()
	}
	i.n.waitUntil("the server to connect again", func() bool { return i.n.metrics()[reconnects] > before })
}

func (i *interceptor) lift() { i.hook.Store(nil) }

func (i *interceptor) pass(s step) error {
	if h := i.hook.Load(); h != nil {
		return (*h)(s)
	}
	return nil
}

// hold is a set of steps that are kept waiting.
type hold struct {
	n       node
	caught  atomic.Int32
	release func()
}

// hold keeps every matching step waiting until the release. It is then passed on, even if the server has gone.
func (i *interceptor) hold(matches func(step) bool) *hold { return i.holdThen(matches, nil) }

// holdThen is hold, and the steps then fail with a verdict that is not nil.
func (i *interceptor) holdThen(matches func(step) bool, verdict error) *hold {
	released := make(chan struct{})
	h := &hold{n: i.n, release: sync.OnceFunc(func() { close(released) })}
	i.set(func(s step) error {
		if !matches(s) {
			return nil
		}
		h.caught.Add(1)
		<-released
		return verdict
	})
	i.n.t.Cleanup(h.release)
	return h
}

func (h *hold) waitCaught() {
	h.n.t.Helper()
	h.n.waitUntil("the step that is to be held", func() bool { return h.caught.Load() > 0 })
}

// before matches a step of this name, whose request holds this text, on its way to the daemon or plugin.
func before(name, text string) func(step) bool {
	return func(s step) bool { return !s.Done && s.Name == name && strings.Contains(s.Text, text) }
}

// after is before for a step's answer.
func after(name, text string) func(step) bool {
	return func(s step) bool { return s.Done && s.Name == name && strings.Contains(s.Text, text) }
}

func onBackend[T any](docker, containerd T) T {
	if testbed.IsDocker() {
		return docker
	}
	return containerd
}

func createStep() string { return onBackend("POST /containers/create", "Containers/Create") }

func startStep() string { return onBackend("POST /containers/ID/start", "Tasks/Start") }

// shortly is the deadline of a call that is meant to time out on something that is held.
func (n node) shortly() context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	n.t.Cleanup(cancel)
	return ctx
}
