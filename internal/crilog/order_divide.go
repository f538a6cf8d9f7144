package crilog

import "bytes"

// divide finds the ends of a stream's turns that share one, from the offset at on.
func divide(turns []turn, stream int, file *plainStream, at int64) {
	var sharers []*turn
	for i := range turns {
		t := &turns[i]
		if t.stream != stream {
			continue
		}
		if len(sharers) > 0 && (t.writes == 0 || t.end != sharers[0].end) {
			end := sharers[0].end
			shareLines(sharers, file, at)
			at, sharers = max(at, end), sharers[:0]
		}
		if t.writes > 0 {
			sharers = append(sharers, t)
		} else {
			at = max(at, t.end)
		}
	}
	if len(sharers) > 0 {
		shareLines(sharers, file, at)
	}
}

// shareLines deals lines out in proportion to writes. That is exact when each write holds equally
// many, and most programs write one. It rounds down, which keeps it exact when a write was in the
// file but not yet reported, both for these turns and for the next, which get its report.
func shareLines(turns []*turn, file *plainStream, from int64) {
	b := takeBatch()
	defer b.release()
	end := turns[0].end
	var writes int64
	for _, t := range turns {
		writes += int64(t.writes)
	}
	lines := writes
	if !turns[0].uncounted {
		lines = 0
		for all := (lineScanner{file: file, buffer: b.in, at: from, end: end}); all.next(); {
			lines++
		}
	}
	scanner := lineScanner{file: file, buffer: b.in, at: from, end: end}
	var written, dealt int64
	for _, t := range turns[:len(turns)-1] {
		written += int64(t.writes)
		for dealt < lines*written/writes && scanner.next() {
			dealt++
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
// reader of the turns meets the same error.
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
