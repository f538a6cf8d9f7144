package crilog

import "bytes"

// span is a part of a file, from one offset up to another.
type span struct{ from, to int64 }

// readLines is read for a caller that cuts lines at maxLine, which may be more than the buffer holds. It reports
// whether it has read all that is of use before to. A line that is not finished waits in the file, and costs no memory.
func (s *plainStream) readLines(buffer []byte, part span, maxLine int, last bool) (raw []byte, atEnd bool, err error) {
	raw, err = s.read(buffer, part.from, part.to)
	atEnd = len(raw) < len(buffer) || part.from+int64(len(raw)) == part.to
	if err != nil || atEnd || len(raw) > maxLine || bytes.IndexByte(raw, '\n') >= 0 {
		return raw, atEnd, err
	}
	if s.noNewline.from != part.from {
		s.noNewline = span{part.from, part.from}
	}
	tooLong := part.from + int64(maxLine) + 1
	scanner := lineScanner{file: s, buffer: buffer, at: s.noNewline.to, end: min(part.to, tooLong)}
	if !scanner.next() {
		s.noNewline.to = scanner.at
		if scanner.at < tooLong && !last {
			return nil, true, nil
		}
	}
	buffer = make([]byte, min(scanner.at, part.to)-part.from)
	raw, err = s.read(buffer, part.from, part.to)
	return raw, len(raw) < len(buffer) || scanner.at >= part.to, err
}
