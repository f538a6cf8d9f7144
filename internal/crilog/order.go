package crilog

import (
	"slices"
	"sync"

	"golang.org/x/sys/unix"
)

// maxTurns bounds the memory of a reader that is stuck. Later output lengthens its last two turns.
const maxTurns = 16 << 10

// turn is a stretch of a plain spool in which only one stream was written.
type turn struct {
	stream int
	// end is the stream's offset when the turn ended, unless writes is set.
	end int64
	// writes is set if we looked too late to see where the turn ended. All of the stream's turns
	// with this end then share the bytes before it, and each had this many writes.
	writes int
	// uncounted says that those bytes also hold later writes, which the kernel did not report.
	uncounted bool
}

// order records how the writes to a plain spool's two files were interleaved, which the files
// themselves do not say. It is kept in memory only, and a wrong turn cannot lose or repeat a byte,
// because each reader keeps its own offsets.
type order struct {
	// catchUp makes the watcher add the turns of all the writes that the kernel has reported.
	catchUp func()

	mu sync.Mutex
	// end is how much of each stream belongs to some turn.
	end    [2]int64
	queues []*turnQueue
}

// turnQueue holds the turns that one reader, the log or a tap, has not taken yet.
type turnQueue struct {
	order *order
	turns []turn
}

func (o *order) newQueue() *turnQueue {
	o.mu.Lock()
	defer o.mu.Unlock()
	q := &turnQueue{order: o}
	o.queues = append(o.queues, q)
	return q
}

func (q *turnQueue) close() {
	o := q.order
	o.mu.Lock()
	defer o.mu.Unlock()
	o.queues = slices.DeleteFunc(o.queues, func(other *turnQueue) bool { return other == q })
}

func (o *order) ends() [2]int64 {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.end
}

// add records turns, except those of a stream that has not grown: a trim is reported as a write too.
func (o *order) add(turns ...turn) {
	o.mu.Lock()
	defer o.mu.Unlock()
	before := o.end
	for _, t := range turns {
		if t.end <= before[t.stream] {
			continue
		}
		o.end[t.stream] = t.end
		for _, q := range o.queues {
			q.push(t)
		}
	}
}

func (q *turnQueue) push(t turn) {
	last := len(q.turns) - 1
	if len(q.turns) >= maxTurns {
		t = turn{stream: t.stream, end: t.end}
		if q.turns[last].stream != t.stream {
			last--
		}
	}
	if last >= 0 && t.writes == 0 && q.turns[last].writes == 0 && q.turns[last].stream == t.stream {
		q.turns[last] = t
	} else {
		q.turns = append(q.turns, t)
	}
}

// byLastWrite gives each stream one turn up to its size. With no report of the writes, all that the
// files say is which was written last.
func byLastWrite(stats [2]unix.Stat_t) []turn {
	turns := []turn{{stream: stdout, end: stats[stdout].Size}, {stream: stderr, end: stats[stderr].Size}}
	if stats[stderr].Mtim.Nano() < stats[stdout].Mtim.Nano() {
		slices.Reverse(turns)
	}
	return turns
}

// take returns the turns of all that the files hold and that were not taken before. Each has its
// own end. The reader is at the given offsets.
func (q *turnQueue) take(files *plainFiles, at [2]int64) ([]turn, error) {
	o := q.order
	// The ends come first, so that only a file that was emptied can be shorter.
	ends := o.ends()
	stats, err := files.stat()
	if err != nil {
		return nil, err
	}
	if ends != [2]int64{stats[stdout].Size, stats[stderr].Size} {
		o.mu.Lock()
		for stream, end := range ends {
			if stats[stream].Size < end {
				o.end[stream] = 0
			}
		}
		o.mu.Unlock()
		o.catchUp()
		o.add(byLastWrite(stats)...)
	}
	o.mu.Lock()
	turns := q.turns
	q.turns = nil
	o.mu.Unlock()
	for stream := range files {
		divide(turns, stream, &files[stream], at[stream])
	}
	return turns, nil
}
