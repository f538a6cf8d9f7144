package crilog

import "bytes"

// resolveEnds gives an end of its own to each of a stream's segments that share one. The reader is at offset at.
func resolveEnds(segments []segment, stream int, file *plainStream, at int64) {
	var sameEnd []*segment
	for i := range segments {
		t := &segments[i]
		if t.stream != stream {
			continue
		}
		if len(sameEnd) > 0 && (t.writes == 0 || t.end != sameEnd[0].end) {
			end := sameEnd[0].end
			shareLines(sameEnd, file, at)
			at, sameEnd = max(at, end), sameEnd[:0]
		}
		if t.writes > 0 {
			sameEnd = append(sameEnd, t)
		} else {
			at = max(at, t.end)
		}
	}
	if len(sameEnd) > 0 {
		shareLines(sameEnd, file, at)
	}
}

// shareLines divides lines among segments in proportion to their writes. That is exact when every write
// holds the same number of lines, and most programs write one at a time.
//
// The file may already hold a write whose event has not arrived. These segments then have a line too many,
// and the next ones an event too many. Rounding down keeps the result exact in both cases.
func shareLines(segments []*segment, file *plainStream, from int64) {
	b := takeBatch()
	defer b.release()
	end := segments[0].end
	var writes int64
	for _, t := range segments {
		writes += int64(t.writes)
	}
	lines := writes
	if !segments[0].uncounted {
		lines = 0
		for all := (lineScanner{file: file, buffer: b.in, at: from, end: end}); all.next(); {
			lines++
		}
	}
	scanner := lineScanner{file: file, buffer: b.in, at: from, end: end}
	var written, assigned int64
	for _, t := range segments[:len(segments)-1] {
		written += int64(t.writes)
		for assigned < lines*written/writes && scanner.next() {
			assigned++
		}
		t.end = scanner.at
	}
}

// lineScanner steps over the lines of a part of a file.
type lineScanner struct {
	file           *plainStream
	buffer, unread []byte
	at, end        int64
}

// next moves past a newline, and reports whether there was one. A failed read counts as none: the
// reader of the segments meets the same error.
func (s *lineScanner) next() bool {
	for s.at < s.end {
		if len(s.unread) == 0 {
			if s.unread, _ = s.file.read(s.buffer, s.at, s.end); len(s.unread) == 0 {
				break
			}
		}
		line, rest, found := bytes.Cut(s.unread, []byte{'\n'})
		s.at, s.unread = s.at+int64(len(line)), rest
		if found {
			s.at++
			return true
		}
	}
	return false
}
