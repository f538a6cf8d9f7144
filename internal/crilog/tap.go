package crilog

import (
	"context"
	"io"
	"os"
	"sync"
	"sync/atomic"

	"github.com/criserver/criserver/internal/errclass"
)

// maxTapLag is how much of the spool a slow tap may keep from being trimmed.
const maxTapLag = 256 << 20

// tap copies a plain spool to an attached client. It has its own descriptors and offsets, so a slow client cannot hold up the log.
type tap struct {
	writers [2]io.Writer
	files   plainFiles
	queue   *segmentQueue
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
	// Take in the pending events before the tap's queue exists. Otherwise writes from before the attach
	// would be counted when its first lines are divided among segments, and those would come out in the wrong order.
	f.order.catchUp()
	t := &tap{
		files:   f.source.plainFiles(),
		queue:   f.order.newQueue(),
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
	defer t.files.close()
	defer t.queue.close()
	buffer := make([]byte, 32<<10)
	for ctx.Err() == nil {
		ended, result := set.state()
		segments, err := t.queue.take(&t.files, [2]int64{t.offsets[stdout].Load(), t.offsets[stderr].Load()})
		if err != nil {
			return err
		}
		if result != nil {
			return result
		}
		for _, segment := range segments {
			if err := t.copy(ctx, segment, buffer); err != nil {
				return err
			}
		}
		if ended {
			return nil
		}
		select {
		case <-t.woken:
		case <-ctx.Done():
		}
	}
	return ctx.Err()
}

func (t *tap) copy(ctx context.Context, segment segment, buffer []byte) error {
	writer, offset := t.writers[segment.stream], &t.offsets[segment.stream]
	if writer == nil {
		offset.Store(segment.end)
		return nil
	}
	for ctx.Err() == nil {
		raw, err := t.files[segment.stream].read(buffer, offset.Load(), segment.end)
		// Check after the read. Once a tap is overrun, the spool is trimmed past it and the read may have returned zeros.
		if t.overrun.Load() {
			return errclass.Exhausted.Errorf("the attached client fell more than %d MiB behind the container's output", maxTapLag>>20)
		}
		if err != nil || len(raw) == 0 {
			return err
		}
		offset.Add(int64(len(raw)))
		if _, err := writer.Write(raw); err != nil {
			return err
		}
	}
	return ctx.Err()
}

// add starts t at the spool's end. The lock keeps a trim from passing that place meanwhile.
func (s *tapSet) add(t *tap) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for stream, file := range t.files {
		if info, err := os.Stat(file.path); err == nil {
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

// trimLimit lowers a position to what every tap has read, and gives up on a tap that is too far behind.
func (s *tapSet) trimLimit(at position) position {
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
