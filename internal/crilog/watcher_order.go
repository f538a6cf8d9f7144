package crilog

import (
	"time"

	"golang.org/x/sys/unix"
)

const (
	// A stream is a flood once it has floodWrites in a row between two looks, until it grows by less
	// than calmBytes between two. Its writes are not counted, or they would fill inotify's queue.
	floodWrites = 256
	calmBytes   = 4 << 10
	// maxLooks bounds the search for a moment at which no stream takes over from another.
	maxLooks = 4
	// reportLag is how long a write may be in a file's size before the kernel reports it. If it
	// takes longer, that one write may be put before the other stream's last turn.
	reportLag = 50 * time.Microsecond
)

// orderWatch turns inotify's reports of a plain spool into turns. The watcher's lock guards it.
//
// Reports come in the order of the writes, but hold no size. So the watcher looks at the files'
// sizes as soon as one stream takes over from the other, even during a rest. If it is late, and a
// stream has had several turns, the number of writes in each is what there is to go by.
type orderWatch struct {
	order *order
	paths [2]string
	// alarms interrupt a rest. Only the stream that wrote last has its alarm off, so a container
	// that keeps to one stream costs no further wake-up.
	alarms [2]fileWatch
	// separators keep writes countable. The kernel merges a report into an equal one just before it
	// (inotify_merge in fs/notify/inotify/inotify_fsnotify.c). With a watch on the file as well as
	// on its directory, each write makes two different reports, and none are merged.
	separators [2]fileWatch

	// runs are the reported writes that are in no turn yet.
	runs []run
	// overflowed says that the kernel dropped reports after these.
	overflowed bool
	seen       look
}

// run is a number of writes in a row to one stream.
type run struct{ stream, writes int }

// look is the files' state, and how much had been reported just before.
type look struct {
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
		o.alarms[stream].inotify, o.separators[stream].inotify = w.alarm, w.inotify
		o.alarms[stream].set(path, true)
		o.separators[stream].set(path, true)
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

// look sets the alarms before it reads the sizes, so that no change of stream falls between the two.
func (o *orderWatch) look() {
	last := o.runs[len(o.runs)-1]
	for stream, path := range o.paths {
		o.alarms[stream].set(path, stream != last.stream)
	}
	o.seen = look{stats: o.stat(), runs: len(o.runs), lastWrites: last.writes}
}

// record makes turns of the runs that came before the last look, and keeps the rest for the next.
func (o *orderWatch) record() {
	seen := o.seen
	if seen.runs == 0 {
		return
	}
	last := &o.runs[seen.runs-1]
	later := run{stream: last.stream, writes: last.writes - seen.lastWrites}
	last.writes = seen.lastWrites
	o.countUnlessFlood(o.runs[:seen.runs])
	o.order.add(o.turns(o.runs[:seen.runs])...)

	var rest []run
	if later.writes > 0 {
		rest = append(rest, later)
	}
	o.runs, o.seen, o.overflowed = append(rest, o.runs[seen.runs:]...), look{}, false
}

func (o *orderWatch) turns(runs []run) []turn {
	turns := make([]turn, 0, len(runs))
	for i, r := range runs {
		t := turn{stream: r.stream, end: o.seen.stats[r.stream].Size}
		// Runs alternate, so the same stream's are two apart.
		if o.overflowed || i >= 2 || i+2 < len(runs) {
			t.writes, t.uncounted = r.writes, o.overflowed
		}
		turns = append(turns, t)
	}
	if o.overflowed {
		for _, t := range byLastWrite(o.seen.stats) {
			t.writes, t.uncounted = 1, true
			turns = append(turns, t)
		}
	}
	return turns
}

func (o *orderWatch) countUnlessFlood(runs []run) {
	ends, last := o.order.ends(), runs[len(runs)-1]
	for stream, path := range o.paths {
		separator := &o.separators[stream]
		calm := o.seen.stats[stream].Size-ends[stream] < calmBytes
		flood := stream == last.stream && (last.writes >= floodWrites || (!separator.on && !calm))
		separator.set(path, !flood)
	}
}

// observe reads the kernel's reports, and records the turns that they show.
func (w *watcher) observe() {
	w.readEvents()
	// A size may include writes that came after the reports were read. That is harmless only if they
	// went to the stream that wrote last, so read again to find out.
	for looks, settled := 0, len(w.reported) == 0; !settled && looks < maxLooks; looks++ {
		mixed := false
		for o := range w.reported {
			if o.seen.runs != len(o.runs) {
				o.look()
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

// catchUp is observe for those who cannot wait for the watcher's next round.
func (w *watcher) catchUp() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.closed {
		return
	}
	// The watcher will not find these reports in the queue, and must still wake their followers.
	if w.observe(); len(w.due) > 0 && !w.rung {
		w.rung = true
		w.ring()
	}
}
