package crilog

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"sync"
	"sync/atomic"

	"github.com/criserver/criserver/internal/errclass"
)

// maxTapLag is how much of the spool a slow tap may keep from being trimmed.
const maxTapLag = 256 << 20

// tap reads a plain spool by itself, so that it cannot hold up the log.
type tap struct {
	paths   [2]string
	writers [2]io.Writer
	files   [2]*os.File
	offsets [2]atomic.Int64
	overrun atomic.Bool
	woken   chan struct{}
}

// tapSet is a follower's taps.
type tapSet struct {
	mu     sync.Mutex
	taps   map[*tap]struct{}
	ended  bool
	result error
}

// Tap copies the container's raw output, from now on, to the writers that are not nil. The channel
// gets one result, when the container has ended and all is copied, or when ctx ends.
func (f *Follower) Tap(ctx context.Context, stdout, stderr io.Writer) <-chan error {
	result := make(chan error, 1)
	if f.source.JSONFile != "" {
		result <- errclass.Unsupported.Errorf("a json-file spool does not hold raw output")
		return result
	}
	t := &tap{
		paths:   [2]string{f.source.Stdout, f.source.Stderr},
		writers: [2]io.Writer{stdout, stderr},
		woken:   make(chan struct{}, 1),
	}
	f.taps.add(t)
	f.manager.watcher.interactive(1)
	// A blocked writer must not delay the result.
	stopWatching := context.AfterFunc(ctx, func() { result <- ctx.Err() })
	go func() {
		err := t.run(ctx, &f.taps)
		f.manager.watcher.interactive(-1)
		f.taps.remove(t)
		if stopWatching() {
			result <- err
		}
	}()
	return result
}

func (t *tap) run(ctx context.Context, set *tapSet) error {
	defer func() {
		for _, file := range t.files {
			if file != nil {
				_ = file.Close()
			}
		}
	}()
	buffer := make([]byte, 32<<10)
	for ctx.Err() == nil {
		ended, result := set.state()
		copied := 0
		for stream := range t.writers {
			n, err := t.copy(stream, buffer)
			if err != nil {
				return err
			}
			copied += n
		}
		if result != nil || (ended && copied == 0) {
			return result
		}
		if copied == 0 {
			select {
			case <-t.woken:
			case <-ctx.Done():
			}
		}
	}
	return ctx.Err()
}

func (t *tap) copy(stream int, buffer []byte) (n int, err error) {
	if t.writers[stream] == nil {
		return 0, nil
	}
	if t.files[stream] == nil {
		t.files[stream], err = os.Open(t.paths[stream])
		if errors.Is(err, fs.ErrNotExist) {
			return 0, nil
		}
		if err != nil {
			return 0, err
		}
	}
	n, err = t.files[stream].ReadAt(buffer, t.offsets[stream].Load())
	// This follows the read, which a trim may have turned into zeros.
	if t.overrun.Load() {
		return 0, errclass.Exhausted.Errorf("the attached client fell more than %d MiB behind the container's output", maxTapLag>>20)
	}
	if err != nil && !errors.Is(err, io.EOF) {
		return 0, err
	}
	if n == 0 {
		return 0, nil
	}
	t.offsets[stream].Add(int64(n))
	return t.writers[stream].Write(buffer[:n])
}

// add starts t at the spool's end. The lock keeps a trim from passing that place meanwhile.
func (s *tapSet) add(t *tap) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for stream, path := range t.paths {
		if info, err := os.Stat(path); err == nil {
			t.offsets[stream].Store(info.Size())
		}
	}
	if s.taps == nil {
		s.taps = map[*tap]struct{}{}
	}
	s.taps[t] = struct{}{}
}

func (s *tapSet) remove(t *tap) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.taps, t)
}

func (s *tapSet) wake() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for t := range s.taps {
		signal(t.woken)
	}
}

// end lets each tap copy what is left and stop, or stops it at once with an error.
func (s *tapSet) end(result error) {
	s.mu.Lock()
	if !s.ended {
		s.ended, s.result = true, result
	}
	s.mu.Unlock()
	s.wake()
}

func (s *tapSet) state() (ended bool, result error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.ended, s.result
}

// keep lowers a position to what every tap has read, and gives up on a tap that is too far behind.
func (s *tapSet) keep(at position) position {
	s.mu.Lock()
	defer s.mu.Unlock()
	kept := at
	for t := range s.taps {
		for stream, writer := range t.writers {
			switch offset := t.offsets[stream].Load(); {
			case writer == nil:
			case at.Streams[stream]-offset > maxTapLag:
				t.overrun.Store(true)
			default:
				kept.Streams[stream] = min(kept.Streams[stream], offset)
			}
		}
	}
	return kept
}
