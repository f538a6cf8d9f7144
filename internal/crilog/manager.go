package crilog

import (
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/criserver/criserver/internal/errclass"
)

// suspendTimeout keeps a hung filesystem from holding up a shutdown. A cursor that is not saved loses nothing.
const suspendTimeout = 3 * time.Second

// Counters are told of the bytes written to logs, and of spooled bytes that never will be. Either may be nil.
type Counters struct{ Written, Lost func(bytes int) }

// Manager follows the output of all of a node's containers.
type Manager struct {
	counters Counters
	maxLine  int
	watcher  *watcher
	// These are the constants of the same names, which tests shorten.
	saveDelay, retryDelay, suspendTimeout time.Duration

	mu sync.Mutex
	// followers is nil after Close.
	followers map[*Follower][]*subscription
}

// NewManager returns a manager that follows nothing yet. It cuts lines at maxLine bytes, or for zero only at LineCeiling.
func NewManager(counters Counters, maxLine int64) (*Manager, error) {
	if maxLine <= 0 || maxLine > LineCeiling {
		maxLine = LineCeiling
	}
	watcher, err := newWatcher()
	if err != nil {
		return nil, err
	}
	if counters.Written == nil {
		counters.Written = func(int) {}
	}
	if counters.Lost == nil {
		counters.Lost = func(int) {}
	}
	return &Manager{
		counters: counters, maxLine: int(maxLine), watcher: watcher, followers: map[*Follower][]*subscription{},
		saveDelay: saveDelay, retryDelay: retryDelay, suspendTimeout: suspendTimeout,
	}, nil
}

// Follow starts to copy source to logPath, inside logDir, or resumes from cursorFile. An empty
// logPath or logDir discards the output. The log exists on return, unless it was renamed while no
// one followed it: output then goes to the renamed file until Reopen.
func (m *Manager) Follow(source Source, logDir, logPath, cursorFile string) (*Follower, error) {
	name := logName{dir: logDir, path: logPath}
	if logDir == "" || logPath == "" {
		name = logName{}
	} else if name.path = filepath.Clean(logPath); !filepath.IsLocal(name.path) {
		return nil, errclass.Invalid.Errorf("log_path %q leads outside the pod's log directory", logPath)
	}
	f := &Follower{manager: m, source: source, retryNow: make(chan struct{}, 1), done: make(chan struct{})}
	if source.JSONFile == "" {
		f.order = &order{catchUp: m.watcher.catchUp}
	}
	f.transcoder = transcoder{counters: m.counters, spool: source.open(f.order, m.maxLine), name: name, cursorFile: cursorFile, trimLimit: f.taps.trimLimit}
	err := f.transcoder.open()
	if err == nil {
		err = m.register(f)
	}
	if err != nil {
		f.transcoder.close()
		return nil, err
	}
	f.wake()
	return f, nil
}

func (m *Manager) register(f *Follower) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.followers == nil {
		return errclass.Unavailable.Errorf("the server is shutting down")
	}
	m.followers[f] = m.watcher.subscribe(f.source, f.order, f.wake)
	return nil
}

func (m *Manager) forget(f *Follower) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, s := range m.followers[f] {
		m.watcher.unsubscribe(s)
	}
	delete(m.followers, f)
}

// Close saves every cursor and stops following. Containers go on writing to their spools.
func (m *Manager) Close() error {
	m.mu.Lock()
	followers, closed := slices.Collect(maps.Keys(m.followers)), m.followers == nil
	m.followers = nil
	m.mu.Unlock()
	if closed {
		return nil
	}
	suspended := make(chan struct{}, len(followers))
	for _, f := range followers {
		go func() {
			f.suspend()
			suspended <- struct{}{}
		}()
	}
	for left := len(followers); left > 0; left-- {
		select {
		case <-suspended:
		case <-time.After(m.suspendTimeout):
			return errors.Join(fmt.Errorf("the filesystem of %d logs does not answer", left), m.watcher.close())
		}
	}
	return m.watcher.close()
}
