package crilog

import (
	"bytes"
	"errors"
	"fmt"
	"time"

	"github.com/sirupsen/logrus"
)

const (
	// saveSize is how much of the spool may be read before the cursor is saved and the spool trimmed.
	saveSize = 4 << 20
	// Nothing tells us that kubelet has heard the answer to a reopen. If it has not, it renames the old file
	// over the new one (see cursor.Rotated). If we are down at that moment, the lines since the reopen survive
	// only in the spool. So they are not trimmed until they exceed undoSize and rotationGrace has passed.
	// The size covers a slow kubelet, and the time covers a container that prints that much at once.
	undoSize      = 4 << 20
	rotationGrace = 2 * time.Second
)

// transcoder copies one spool to one log, each record exactly once. It is not safe for concurrent use.
//
// The log itself is the journal. The cursor is saved lazily, but always before the first record
// from another spool file or to another log file. So a new run need only count the output after
// the cursor's place in the log, and pass over as much in the spool.
type transcoder struct {
	counters   Counters
	spool      spool
	name       logName
	cursorFile string
	// trimLimit lowers a position to what other readers of the spool still need.
	trimLimit func(position) position

	// log is nil where output is discarded.
	log       *logFile
	at        position
	rotated   checkpoint
	rotatedAt time.Time
	// unsaved is above zero when the cursor file, or the trimming, is behind.
	unsaved int
	// finished is set once the container has ended and all is logged.
	finished       bool
	saveFailed     bool
	warnedOfLossAt time.Time
}

// open takes up where an earlier run left off.
func (t *transcoder) open() error {
	saved, known := loadCursor(t.cursorFile, t.spool.cursorVersion())
	t.at, t.rotated = saved.Current.At, saved.Rotated
	var lastLine []byte
	var err error
	switch {
	case t.name.path == "":
	case known:
		err = t.resumeLog(saved)
	default:
		if t.log, err = t.name.create(); err == nil {
			lastLine, err = t.log.last()
		}
	}
	if err != nil {
		return err
	}
	before := t.at
	lost, err := t.spool.resume(&t.at, lastLine)
	if err != nil {
		return fmt.Errorf("read the container's output: %w", err)
	}
	if t.log != nil && t.log.id == saved.Rotated.Log && t.log.id != saved.Current.Log {
		// A reopen was undone, and what was trimmed since went with the new file.
		lost += max(t.at.since(before), 0)
	}
	t.countLost(lost)
	t.save()
	return nil
}

func (t *transcoder) resumeLog(saved cursor) (err error) {
	from := saved.Current
	if t.log, err = t.name.find(from.Log); t.log == nil && err == nil {
		from = saved.Rotated
		t.log, err = t.name.renamedBack(from.Log)
	}
	if err != nil {
		return fmt.Errorf("look for the log: %w", err)
	}
	if t.log != nil {
		t.at = from.At
		if err := t.log.scan(from.LogSize, t.skipLogged); err != nil {
			return fmt.Errorf("read the end of the log: %w", err)
		}
		// If the log was renamed and none has replaced it, stay with it: kubelet is about to either
		// ask for a reopen, or rename it back over any file that we made.
		if exists, same := t.name.holds(t.log); same || !exists {
			return nil
		}
		return t.reopen()
	}
	t.log, err = t.name.create()
	return err
}

// skipLogged moves the position in the spool past a line that is already in the log.
func (t *transcoder) skipLogged(line []byte) {
	if r, ok := parseRecord(line); ok {
		t.at.skip(r)
	}
}

// step copies one batch, and reports whether there may be more.
func (t *transcoder) step(final bool) (bool, error) {
	if err := t.followRenameBack(); err != nil {
		return false, fmt.Errorf("return to the previous log file: %w", err)
	}
	b := takeBatch()
	defer b.release()
	before := t.at
	more, err := t.spool.read(&t.at, b, final)
	if err != nil {
		t.at = before
		return false, fmt.Errorf("read the container's output: %w", err)
	}
	if t.log != nil && len(b.out) > 0 {
		written, err := t.log.write(b.out)
		t.counters.Written(written)
		if err != nil {
			t.at = before
			for line := range bytes.Lines(b.out[:written]) {
				t.skipLogged(line[:len(line)-1])
			}
			t.unsaved += written
			return false, fmt.Errorf("write the log: %w", err)
		}
	}
	t.countLost(b.lost)
	t.unsaved += len(b.out)
	if t.unsaved >= saveSize || b.lost > 0 || t.at.File != before.File || t.at.precedes(before) {
		t.save()
	}
	return more, nil
}

// precedes reports whether a spool file was emptied between q and p. It also holds when a held line has grown.
func (p position) precedes(q position) bool {
	return p.Offset < q.Offset || p.Streams[stdout] < q.Streams[stdout] || p.Streams[stderr] < q.Streams[stderr]
}

// since returns how much of a plain spool lies between q and p.
func (p position) since(q position) int64 {
	return p.Streams[stdout] - q.Streams[stdout] + p.Streams[stderr] - q.Streams[stderr]
}

// mayBeUndone reports whether kubelet could yet rename the previous file over the log.
func (t *transcoder) mayBeUndone() bool {
	return t.log != nil && !t.finished && t.rotated.Log != fileID{} && t.rotated.Log != t.log.id
}

func (t *transcoder) countLost(lost int64) {
	if lost == 0 || t.log == nil {
		return
	}
	t.counters.Lost(int(lost))
	if time.Since(t.warnedOfLossAt) > time.Minute {
		t.warnedOfLossAt = time.Now()
		logrus.WithField("log", t.name.String()).Warnf("About %d bytes of spooled output were overwritten, dropped or damaged before they were read", lost)
	}
}

// reopen moves on to whichever file now has the log's name.
func (t *transcoder) reopen() error {
	if t.log == nil {
		return nil
	}
	ended, err := t.checkpoint()
	if err = errors.Join(err, t.log.truncateTorn()); err != nil {
		return err
	}
	log, err := t.name.create()
	if err != nil {
		return err
	}
	if log.id != t.log.id {
		t.rotated, t.rotatedAt = ended, time.Now()
	}
	t.log.close()
	t.log = log
	t.save()
	return nil
}

// followRenameBack returns to the previous file, with all that was written since, if kubelet has
// renamed that over the new one. It does so when it misses the answer to a reopen.
func (t *transcoder) followRenameBack() error {
	if t.log == nil || !t.log.unlinked() {
		return nil
	}
	old, err := t.name.renamedBack(t.rotated.Log)
	if old == nil {
		return err
	}
	if err := old.continueWith(t.log, t.rotated.LogSize); err != nil {
		old.close()
		return err
	}
	t.log.close()
	t.log = old
	t.save()
	return nil
}

func (t *transcoder) checkpoint() (checkpoint, error) {
	if t.log == nil {
		return checkpoint{At: t.at}, nil
	}
	size, err := t.log.size()
	return checkpoint{Log: t.log.id, LogSize: size, At: t.at}, err
}

// save writes the cursor and trims the spool. The log goes on if it fails: only a crash before the
// next save could then repeat lines.
func (t *transcoder) save() {
	current, err := t.checkpoint()
	if err == nil {
		err = cursor{Version: t.spool.cursorVersion(), Current: current, Rotated: t.rotated}.save(t.cursorFile)
	}
	if err != nil && !t.saveFailed {
		logrus.WithError(err).WithField("log", t.name.String()).Warn("The log's cursor cannot be saved")
	}
	t.saveFailed = err != nil
	t.unsaved = 0
	done, inGrace := t.trimLimit(t.at), t.mayBeUndone() && time.Since(t.rotatedAt) < rotationGrace
	if t.saveFailed || inGrace || done.Streams != t.at.Streams {
		t.unsaved = 1
	}
	if inGrace || (t.mayBeUndone() && t.at.since(t.rotated.At) < undoSize) {
		done.Streams = [2]int64{
			min(done.Streams[stdout], t.rotated.At.Streams[stdout]),
			min(done.Streams[stderr], t.rotated.At.Streams[stderr]),
		}
	}
	t.spool.trim(done)
}

// finish ends a log that has been read to its end.
func (t *transcoder) finish() {
	if t.log != nil {
		// kubelet asks for no reopen once a container has exited, yet expects the name to exist.
		if exists, _ := t.name.holds(t.log); !exists {
			if empty, err := t.name.createIfDirExists(); err == nil {
				empty.close()
			}
		}
	}
	t.finished = true
	t.save()
}

func (t *transcoder) close() {
	t.spool.close()
	t.log.close()
}
