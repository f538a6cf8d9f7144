package crilog

import (
	"bytes"
	"errors"
	"io"
	"io/fs"
	"os"
	"sync"
	"time"

	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"
)

// trimSize is the least that is worth punching out of a file. It is above any block size, so that
// a trimmed file always begins with a hole.
const trimSize = 128 << 10

// maxBacklog is how much unread output a stream may build up while we follow it. Nothing slows a container
// that writes to a file, and kubelet does not count this one, so a flood would otherwise fill the node's disk.
const maxBacklog = 512 << 20

// plainSpool is a file of raw output for each stream.
type plainSpool struct {
	streams    plainFiles
	maxBacklog int64
	maxLine    int
	queue      *segmentQueue
	// segments are those taken from the queue. The last read copied the first few, and ended at copiedTo.
	segments []segment
	copied   int
	copiedTo [2]int64
}

// plainFiles are one reader's handles on a plain spool.
type plainFiles [2]plainStream

type plainStream struct {
	path    string
	file    *os.File
	trimmed int64
	// downtimeBacklog is what is still unread of the output from while we were down. It does not count towards maxBacklog.
	downtimeBacklog int64
	// noNewline is as much of a long line as has been searched, so that it is not searched again each time that it grows.
	noNewline span
}

// stat opens the file if need be. One that does not exist yet is empty.
func (s *plainStream) stat() (stat unix.Stat_t, err error) {
	if s.file == nil {
		s.file, err = os.OpenFile(s.path, os.O_RDWR, 0)
		if errors.Is(err, fs.ErrNotExist) {
			return stat, nil
		}
		if err != nil {
			return stat, err
		}
	}
	err = unix.Fstat(int(s.file.Fd()), &stat)
	return stat, err
}

// read returns as much of the bytes between two offsets as the file has and the buffer holds.
func (s *plainStream) read(buffer []byte, from, to int64) ([]byte, error) {
	if s.file == nil || from >= to {
		return nil, nil
	}
	n, err := s.file.ReadAt(buffer[:min(to-from, int64(len(buffer)))], from)
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return buffer[:n], err
}

func (f *plainFiles) stat() (stats [2]unix.Stat_t, err error) {
	for i := range f {
		if stats[i], err = f[i].stat(); err != nil {
			break
		}
	}
	return stats, err
}

func (f *plainFiles) close() {
	for i := range f {
		if file := f[i].file; file != nil {
			_ = file.Close()
		}
	}
}

func (s *plainSpool) resume(at *position, _ []byte) (int64, error) {
	for i := range s.streams {
		stream := &s.streams[i]
		stat, err := stream.stat()
		if err != nil {
			return 0, err
		}
		// After a power cut the cursor may be ahead of the file, or behind its hole.
		if at.Streams[i] = min(at.Streams[i], stat.Size); at.Streams[i] < stat.Size {
			if at.Streams[i], err = stream.skipHole(at.Streams[i], stat.Size); err != nil {
				return 0, err
			}
		}
		stream.downtimeBacklog = stat.Size - at.Streams[i]
	}
	return 0, nil
}

// skipHole returns the first offset, at or after from, that has not been trimmed.
func (s *plainStream) skipHole(from, size int64) (int64, error) {
	data, err := s.file.Seek(from, unix.SEEK_DATA)
	if errors.Is(err, unix.ENXIO) {
		return size, nil
	}
	if err != nil || data == from {
		return from, err
	}
	// A punch that ends inside a block leaves zeros there.
	b := takeBatch()
	defer b.release()
	n, err := s.file.ReadAt(b.in, data)
	if err != nil && !errors.Is(err, io.EOF) {
		return from, err
	}
	return data + int64(n-len(bytes.TrimLeft(b.in[:n], "\x00"))), nil
}

func (s *plainSpool) read(at *position, b *batch, final bool) (more bool, err error) {
	// If the last batch did not all reach the log, at has been moved back, and its segments are needed again.
	if at.Streams == s.copiedTo {
		s.segments = s.segments[s.copied:]
	}
	s.copied = 0
	// With segments left from an earlier read, the queue is not asked, so there may be more after them.
	fresh := len(s.segments) == 0
	if fresh {
		if s.segments, err = s.queue.take(&s.streams, at.Streams); err != nil {
			return false, err
		}
	}
	stats, err := s.streams.stat()
	if err != nil {
		return false, err
	}
	for i := range s.streams {
		if stats[i].Size < at.Streams[i] {
			// Someone emptied the file, and the writer appends from its new end.
			at.Streams[i], s.streams[i].trimmed, s.streams[i].noNewline = 0, 0, span{}
			s.segments = append(s.segments, segment{stream: i, end: stats[i].Size})
		}
	}
	if !final {
		// After a drop, return with no records, so that the cursor is saved first. A restart finds its place by
		// counting the records logged since the cursor, which would be wrong across the gap.
		if err := s.dropExcess(at, b, stats); err != nil || b.lost > 0 {
			return true, err
		}
	}
	b.scratch = time.Now().UTC().AppendFormat(b.scratch[:0], timeLayout)
	copied, err := s.copySegments(s.segments, at, b, false)
	more = copied < len(s.segments) || !fresh
	if final && !more && err == nil {
		var ended int
		ended, err = s.copySegments(byLastWrite(stats), at, b, true)
		more = ended < len(stats)
	}
	if err != nil {
		return false, err
	}
	for i := range s.streams {
		s.streams[i].downtimeBacklog = max(min(s.streams[i].downtimeBacklog, stats[i].Size-at.Streams[i]), 0)
	}
	s.copied, s.copiedTo = copied, at.Streams
	return more, nil
}

// copySegments appends records, with the timestamp in b.scratch, and returns how many segments it got
// through. A line belongs to the segment in which it ends. With last set, so does an unterminated one.
func (s *plainSpool) copySegments(segments []segment, at *position, b *batch, last bool) (int, error) {
	for i, t := range segments {
		raw, atEnd, err := s.streams[t.stream].readLines(b.in, span{at.Streams[t.stream], t.end}, s.maxLine, last)
		if err != nil {
			return i, err
		}
		used, full := b.cutLines(raw, b.scratch, t.stream, s.maxLine, last && atEnd)
		at.Streams[t.stream] += int64(used)
		if full || !atEnd {
			return i, nil
		}
	}
	return len(segments), nil
}

// dropExcess skips the oldest lines of a stream whose backlog exceeds maxBacklog, and counts them as lost.
func (s *plainSpool) dropExcess(at *position, b *batch, stats [2]unix.Stat_t) error {
	for i := range s.streams {
		stream := &s.streams[i]
		if stats[i].Size-at.Streams[i] <= stream.downtimeBacklog+s.maxBacklog {
			continue
		}
		to := stats[i].Size - stream.downtimeBacklog - s.maxBacklog/2
		n, err := stream.file.ReadAt(b.in[:DefaultMaxLine], to)
		if err != nil && !errors.Is(err, io.EOF) {
			return err
		}
		to += int64(bytes.IndexByte(b.in[:n], '\n') + 1)
		b.lost += to - at.Streams[i]
		at.Streams[i] = to
	}
	return nil
}

// cutLines appends a record for each line or whole piece of raw, and for the rest if that is the
// stream's last. It returns how much it used, and whether it stopped for want of room.
func (b *batch) cutLines(raw, timestamp []byte, stream, maxLine int, last bool) (used int, full bool) {
	for used < len(raw) {
		if len(b.out) >= writeSize {
			return used, true
		}
		rest := raw[used:min(len(raw), used+maxLine+1)]
		r := record{stream: stream}
		switch end := bytes.IndexByte(rest, '\n'); {
		case end >= 0:
			r.content = rest[:end]
			used++
		case len(rest) > maxLine || last:
			r.content, r.partial = rest[:min(len(rest), maxLine)], true
		default:
			return used, false
		}
		used += len(r.content)
		b.out = appendRecord(b.out, timestamp, r)
	}
	return used, false
}

var warnOfNoTrim sync.Once

func (s *plainSpool) trim(at position) {
	for i := range s.streams {
		stream := &s.streams[i]
		if stream.file == nil || at.Streams[i]-stream.trimmed < trimSize {
			continue
		}
		// From zero each time, so that the block in which the last punch ended is freed too.
		err := unix.Fallocate(int(stream.file.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, 0, at.Streams[i])
		if err == nil {
			stream.trimmed = at.Streams[i]
		} else if errors.Is(err, unix.EOPNOTSUPP) {
			warnOfNoTrim.Do(func() {
				logrus.Warnf("The filesystem of %s cannot punch holes, so output stays there until its container is removed", stream.path)
			})
		}
	}
}

func (*plainSpool) cursorVersion() byte { return countsRecords }

func (s *plainSpool) close() {
	s.streams.close()
}
