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

// maxLead is how far a stream may outrun its log while we follow it. Nothing slows a container that
// writes to a file, and kubelet does not count this one, so a flood would otherwise fill the node's disk.
const maxLead = 512 << 20

// plainSpool is a file of raw output for each stream.
type plainSpool struct {
	streams [2]plainStream
	maxLead int64
}

type plainStream struct {
	path    string
	file    *os.File
	trimmed int64
	// inherited is what is left of the backlog from our downtime, which is no lead.
	inherited int64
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
		stream.inherited = stat.Size - at.Streams[i]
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
	var stats [2]unix.Stat_t
	for i := range s.streams {
		if stats[i], err = s.streams[i].stat(); err != nil {
			return false, err
		}
	}
	if !final {
		// The batch then holds no record, so that the cursor is saved before the next.
		if err := s.shed(at, b, stats); err != nil || b.lost > 0 {
			return true, err
		}
	}
	// Two files do not record how their lines were interleaved, only which was written last.
	order := [2]int{stdout, stderr}
	if stats[stderr].Mtim.Nano() < stats[stdout].Mtim.Nano() {
		order = [2]int{stderr, stdout}
	}
	timestamp := time.Now().UTC().AppendFormat(b.scratch[:0], timeLayout)
	b.scratch = timestamp
	for _, i := range order {
		stream, size := &s.streams[i], stats[i].Size
		if size < at.Streams[i] {
			// Someone emptied the file, and the writer appends from its new end.
			at.Streams[i], stream.trimmed = 0, 0
		}
		if size == at.Streams[i] {
			continue
		}
		n, err := stream.file.ReadAt(b.in[:min(size-at.Streams[i], readSize)], at.Streams[i])
		if err != nil && !errors.Is(err, io.EOF) {
			return false, err
		}
		atEnd := at.Streams[i]+int64(n) == size
		used, full := b.cutLines(b.in[:n], timestamp, i, final && atEnd)
		at.Streams[i] += int64(used)
		stream.inherited = min(stream.inherited, size-at.Streams[i])
		more = more || full || !atEnd
	}
	return more, nil
}

// shed passes over the oldest lines of a stream that is too far ahead, and counts them as lost.
func (s *plainSpool) shed(at *position, b *batch, stats [2]unix.Stat_t) error {
	for i := range s.streams {
		stream := &s.streams[i]
		if stats[i].Size-at.Streams[i] <= stream.inherited+s.maxLead {
			continue
		}
		to := stats[i].Size - stream.inherited - s.maxLead/2
		n, err := stream.file.ReadAt(b.in[:maxPiece], to)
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
func (b *batch) cutLines(raw, timestamp []byte, stream int, last bool) (used int, full bool) {
	room := len(b.out) + writeSize
	for used < len(raw) {
		if len(b.out) >= room {
			return used, true
		}
		rest := raw[used:min(len(raw), used+maxPiece+1)]
		r := record{stream: stream}
		switch end := bytes.IndexByte(rest, '\n'); {
		case end >= 0:
			r.content = rest[:end]
			used++
		case len(rest) > maxPiece || last:
			r.content, r.partial = rest[:min(len(rest), maxPiece)], true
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

func (s *plainSpool) close() {
	for i := range s.streams {
		if file := s.streams[i].file; file != nil {
			_ = file.Close()
		}
	}
}
