package crilog

import (
	"time"

	"golang.org/x/sys/unix"
)

const (
	// A stream counts as flooding once it has floodWrites in a row between two snapshots, and until it grows by
	// less than calmBytes between two. Its writes are not counted meanwhile, or they would fill inotify's queue.
	floodWrites = 256
	calmBytes   = 4 << 10
	// maxSnapshots bounds the attempts to read the sizes at a moment when no container is switching streams.
	maxSnapshots = 4
	// reportLag is how long a write may be in a file's size before the kernel reports it. If it
	// takes longer, that one write may be put before the other stream's last segment.
	reportLag = 50 * time.Microsecond
)

// orderWatch converts inotify's reports of a plain spool into segments. The watcher's lock guards it.
//
// Reports come in the order of the writes, but hold no size. So the watcher reads the files'
// sizes as soon as one stream takes over from the other, even during a pause. If it is late, and a
// stream has had several segments, their ends are estimated from the number of writes in each.
type orderWatch struct {
	order *order
	paths [2]string
	// switchWatches interrupt the watcher's pause. The one on the stream that wrote last is off, so a
	// container that keeps to one stream costs no further wake-up.
	switchWatches [2]fileWatch
	// countWatches keep writes countable. The kernel merges a report into an equal one just before it
	// (inotify_merge in fs/notify/inotify/inotify_fsnotify.c). With a watch on the file as well as
	// on its directory, each write makes two different reports, and none are merged.
	countWatches [2]fileWatch

	// runs are the reported writes that are in no segment yet.
	runs []run
	// overflowed says that the kernel dropped reports after these.
	overflowed bool
	seen       snapshot
}

// run is a number of writes in a row to one stream.
type run struct{ stream, writes int }

// snapshot is the files' state, and how much had been reported just before.
type snapshot struct {
	stats            [2]unix.Stat_t
	runs, lastWrites int
}

// fileWatch is a watch for writes to one file, which can be turned off and on.
type fileWatch struct {
	inotify, watch int
	on             bool
}

// set changes the mask, which is far cheaper than a new watch. A failure costs only precision.
func (f *fileWatch) set(path string, on bool) {
	if on == f.on {
		return
	}
	mask := uint32(unix.IN_DELETE_SELF) // A mask cannot be empty.
	if on {
		mask = unix.IN_MODIFY
	}
	if watch, err := unix.InotifyAddWatch(f.inotify, path, mask); err == nil {
		f.watch, f.on = watch, on
	}
}

func (f *fileWatch) remove() {
	if f.watch > 0 {
		_, _ = unix.InotifyRmWatch(f.inotify, uint32(f.watch))
	}
}

// watchOrder starts to record the order of writes. What the files already hold has none.
func (w *watcher) watchOrder(order *order, paths [2]string) *orderWatch {
	o := &orderWatch{order: order, paths: paths}
	for stream, path := range paths {
		o.switchWatches[stream].inotify, o.countWatches[stream].inotify = w.switchInotify, w.inotify
		o.switchWatches[stream].set(path, true)
		o.countWatches[stream].set(path, true)
	}
	order.add(byLastWrite(o.stat())...)
	return o
}

// stat takes a file that it cannot see to be empty. The readers have descriptors, and report errors.
func (o *orderWatch) stat() (stats [2]unix.Stat_t) {
	for stream, path := range o.paths {
		_ = unix.Stat(path, &stats[stream])
	}
	return stats
}

func (o *orderWatch) written(stream int) {
	if last := len(o.runs) - 1; last >= 0 && o.runs[last].stream == stream {
		o.runs[last].writes++
	} else {
		o.runs = append(o.runs, run{stream: stream, writes: 1})
	}
}

// takeSnapshot sets the switchWatches before it reads the sizes, so that no change of stream falls between the two.
func (o *orderWatch) takeSnapshot() {
	last := o.runs[len(o.runs)-1]
	for stream, path := range o.paths {
		o.switchWatches[stream].set(path, stream != last.stream)
	}
	o.seen = snapshot{stats: o.stat(), runs: len(o.runs), lastWrites: last.writes}
}

// record makes segments of the runs that came before the last snapshot, and keeps the rest for the next.
func (o *orderWatch) record() {
	seen := o.seen
	if seen.runs == 0 {
		return
	}
	last := &o.runs[seen.runs-1]
	later := run{stream: last.stream, writes: last.writes - seen.lastWrites}
	last.writes = seen.lastWrites
	o.countUnlessFlood(o.runs[:seen.runs])
	o.order.add(o.segments(o.runs[:seen.runs])...)

	var rest []run
	if later.writes > 0 {
		rest = append(rest, later)
	}
	o.runs, o.seen, o.overflowed = append(rest, o.runs[seen.runs:]...), snapshot{}, false
}

func (o *orderWatch) segments(runs []run) []segment {
	segments := make([]segment, 0, len(runs))
	for i, r := range runs {
		t := segment{stream: r.stream, end: o.seen.stats[r.stream].Size}
		// Runs alternate, so the same stream's are two apart.
		if o.overflowed || i >= 2 || i+2 < len(runs) {
			t.writes, t.uncounted = r.writes, o.overflowed
		}
		segments = append(segments, t)
	}
	if o.overflowed {
		for _, t := range byLastWrite(o.seen.stats) {
			t.writes, t.uncounted = 1, true
			segments = append(segments, t)
		}
	}
	return segments
}

// countUnlessFlood switches the counting of writes off for a flooding stream, and on for any other.
func (o *orderWatch) countUnlessFlood(runs []run) {
	ends, last := o.order.ends(), runs[len(runs)-1]
	for stream, path := range o.paths {
		countWatch := &o.countWatches[stream]
		calm := o.seen.stats[stream].Size-ends[stream] < calmBytes
		flood := stream == last.stream && (last.writes >= floodWrites || (!countWatch.on && !calm))
		countWatch.set(path, !flood)
	}
}

// observe reads the kernel's reports, and records the segments that they show.
func (w *watcher) observe() {
	w.readEvents()
	// A size may include writes that came after the reports were read. That is harmless only if they
	// went to the stream that wrote last, so read again to find out.
	for attempt, settled := 0, len(w.reported) == 0; !settled && attempt < maxSnapshots; attempt++ {
		mixed := false
		for o := range w.reported {
			if o.seen.runs != len(o.runs) {
				o.takeSnapshot()
				mixed = mixed || len(o.runs) > 1
			}
		}
		if mixed {
			// time.Sleep would take a whole millisecond.
			_ = unix.Nanosleep(new(unix.NsecToTimespec(reportLag.Nanoseconds())), nil)
		}
		w.readEvents()
		settled = true
		for o := range w.reported {
			settled = settled && o.seen.runs == len(o.runs)
		}
	}
	for o := range w.reported {
		if o.record(); len(o.runs) == 0 {
			delete(w.reported, o)
		}
	}
}

// catchUp runs observe for a reader that cannot wait for the watcher's next round.
func (w *watcher) catchUp() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.closed {
		return
	}
	// The watcher will not find these reports in the queue, and must still wake their followers.
	if w.observe(); len(w.due) > 0 && !w.interrupted {
		w.interrupted = true
		w.interrupt()
	}
}
