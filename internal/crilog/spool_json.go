package crilog

import (
	"bytes"
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"
)

// jsonSpool is the files of Docker's json-file driver.
type jsonSpool struct {
	path string
	// file is the one being read. It stays readable if Docker rotates it away.
	file *os.File
	// rotatedAway is set once Docker is known to write to another file.
	rotatedAway bool
	lines       jsonLines
	// began is where the last read began, and heldThen what was held there.
	began    position
	heldThen [2]heldLine
}

func (s *jsonSpool) resume(at *position, lastLine []byte) (int64, error) {
	files, err := listSpool(s.path)
	if err != nil {
		return 0, err
	}
	defer func() { files.closeExcept(s.file) }()
	if lastLine != nil {
		if *at, err = files.after(lastLine, s.lines.maxLine); err != nil {
			return 0, err
		}
	}
	if i := files.index(at.File); i >= 0 {
		s.file = files[i].file
		return s.lines.recall(files, at)
	}
	lost := s.lines.fit(at)
	if at.File != (fileID{}) && len(files) > 0 {
		// Docker rotates at a fixed size. Whole files may be gone too, and have left no trace.
		lost += max(files[0].size()-at.Offset, 1)
	}
	*at = position{}
	return lost, nil
}

func (s *jsonSpool) read(at *position, b *batch, final bool) (bool, error) {
	// If the last batch did not all reach the log, at has been moved back, and what was held there is needed again.
	if s.began.File != (fileID{}) && at.File == s.began.File && at.Offset == s.began.Offset {
		s.lines.held = s.heldThen
	}
	b.lost += s.lines.fit(at)
	s.began, s.heldThen = *at, s.lines.held
	more, err := s.readFile(at, b)
	if final && !more && err == nil {
		s.lines.flush(b, at)
	}
	return more, err
}

func (s *jsonSpool) readFile(at *position, b *batch) (bool, error) {
	if s.file == nil {
		return s.next(at, b)
	}
	var own, named unix.Stat_t
	// Check the name before the size. If the file has been rotated away by then, the size is final. In the
	// other order, lines written between the two calls would be lost when we move on to the next file.
	nameErr := unix.Stat(s.path, &named)
	if err := unix.Fstat(int(s.file.Fd()), &own); err != nil {
		return false, err
	}
	s.rotatedAway = s.rotatedAway || errors.Is(nameErr, unix.ENOENT) || (nameErr == nil && named.Ino != own.Ino)
	if own.Size < at.Offset {
		// Operators empty these files to free space, and Docker appends from the new end.
		at.Offset, at.Skip = 0, 0
		at.Streams = [2]int64{min(at.Streams[stdout], 0), min(at.Streams[stderr], 0)}
	}
	n, err := s.file.ReadAt(b.in[:min(own.Size-at.Offset, readSize)], at.Offset)
	if err != nil && !errors.Is(err, io.EOF) {
		return false, err
	}
	atEnd := at.Offset+int64(n) == own.Size
	used := b.transcodeJSON(b.in[:n], &s.lines, at)
	if used == 0 && s.rotatedAway && atEnd {
		moved, err := s.next(at, b)
		if moved {
			b.lost += int64(n)
		}
		return moved, err
	}
	at.Offset += int64(used)
	return s.rotatedAway || !atEnd, nil
}

// transcodeJSON appends the records of in's whole lines, less what at says is logged, and returns how much it used.
func (b *batch) transcodeJSON(in []byte, lines *jsonLines, at *position) int {
	whole := bytes.LastIndexByte(in, '\n') + 1
	if whole == 0 && len(in) == readSize {
		b.lost += readSize
		return readSize
	}
	for line := range bytes.Lines(in[:whole]) {
		r, timestamp, damaged, ok := b.parseJSONLine(line[:len(line)-1])
		b.lost += int64(damaged)
		if ok {
			lines.add(b, at, r, timestamp)
		}
	}
	return whole
}

// next moves to the file after the current one, or to the oldest. It reports whether there is one.
func (s *jsonSpool) next(at *position, b *batch) (bool, error) {
	files, err := listSpool(s.path)
	if err != nil {
		return false, err
	}
	defer func() { files.closeExcept(s.file) }()
	i := files.index(at.File) + 1
	deleted := s.file != nil && i == 0
	if deleted {
		// If it was an operator who deleted it, the files before it are still there.
		i = files.countOlder(s.file)
	}
	if i == len(files) {
		return false, nil
	}
	if deleted {
		b.lost += files.lostSince(s.file)
	}
	s.close()
	s.file, s.rotatedAway = files[i].file, false
	at.File, at.Offset = files[i].id, 0
	return true, nil
}

// trim leaves the files alone: they are Docker's, and it bounds them.
func (*jsonSpool) trim(position) {}

func (*jsonSpool) cursorVersion() byte { return countsBytes }

func (s *jsonSpool) close() {
	if s.file != nil {
		_ = s.file.Close()
	}
}
