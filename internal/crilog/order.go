package crilog

import (
	"slices"
	"sync"

	"golang.org/x/sys/unix"
)

// maxSegments bounds the memory of a reader that is stuck. Beyond it, new output extends each stream's last segment,
// so the order between the streams is lost but no output is.
const maxSegments = 16 << 10

// segment is a stretch of a plain spool in which only one stream was written.
type segment struct {
	stream int
	// end is the stream's offset when the segment ended, unless writes is set.
	end int64
	// writes is set if the file's size was read too late to tell where the segment ended. Several segments of
	// the stream then have the same end, and resolveEnds divides the bytes among them by their numbers of writes.
	writes int
	// uncounted says that those bytes also hold later writes, which the kernel did not report.
	uncounted bool
}

// order records how the writes to a plain spool's two files were interleaved, which the files
// themselves do not say. It is kept in memory only, and a wrong segment cannot lose or repeat a byte,
// because each reader keeps its own offsets.
type order struct {
	// catchUp makes the watcher add the segments of all the writes that the kernel has reported.
	catchUp func()

	mu sync.Mutex
	// end is how much of each stream belongs to some segment.
	end    [2]int64
	queues []*segmentQueue
}

// segmentQueue holds the segments that one reader, the log or a tap, has not taken yet.
type segmentQueue struct {
	order    *order
	segments []segment
}

func (o *order) newQueue() *segmentQueue {
	o.mu.Lock()
	defer o.mu.Unlock()
	q := &segmentQueue{order: o}
	o.queues = append(o.queues, q)
	return q
}

func (q *segmentQueue) close() {
	o := q.order
	o.mu.Lock()
	defer o.mu.Unlock()
	o.queues = slices.DeleteFunc(o.queues, func(other *segmentQueue) bool { return other == q })
}

func (o *order) ends() [2]int64 {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.end
}

// add records segments, except those of a stream that has not grown: inotify also reports our own hole punching as a write.
func (o *order) add(segments ...segment) {
	o.mu.Lock()
	defer o.mu.Unlock()
	before := o.end
	for _, t := range segments {
		if t.end <= before[t.stream] {
			continue
		}
		o.end[t.stream] = t.end
		for _, q := range o.queues {
			q.push(t)
		}
	}
}

func (q *segmentQueue) push(t segment) {
	last := len(q.segments) - 1
	if len(q.segments) >= maxSegments {
		t = segment{stream: t.stream, end: t.end}
		if q.segments[last].stream != t.stream {
			last--
		}
	}
	if last >= 0 && t.writes == 0 && q.segments[last].writes == 0 && q.segments[last].stream == t.stream {
		q.segments[last] = t
	} else {
		q.segments = append(q.segments, t)
	}
}

// byLastWrite gives each stream one segment up to its size. With no report of the writes, all that the
// files say is which was written last.
func byLastWrite(stats [2]unix.Stat_t) []segment {
	segments := []segment{{stream: stdout, end: stats[stdout].Size}, {stream: stderr, end: stats[stderr].Size}}
	if stats[stderr].Mtim.Nano() < stats[stdout].Mtim.Nano() {
		slices.Reverse(segments)
	}
	return segments
}

// take returns the segments of all that the files hold and that were not taken before, each with its
// end resolved. The reader is at the given offsets.
func (q *segmentQueue) take(files *plainFiles, at [2]int64) ([]segment, error) {
	o := q.order
	// Read the ends before the sizes. A file only grows, so a size below its end then proves that someone emptied it.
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
	segments := q.segments
	q.segments = nil
	o.mu.Unlock()
	for stream := range files {
		resolveEnds(segments, stream, &files[stream], at[stream])
	}
	return segments, nil
}
