package crilog

import "bytes"

// jsonLines turns Docker's records, which it has cut at dockerPiece, into ours, which are cut at maxLine.
//
// The two do not correspond one to one, so a position counts bytes; see position.Streams. That count means the
// same under any maxLine, which may change across a restart.
type jsonLines struct {
	maxLine int
	held    [2]heldLine
}

// heldLine is the start of a line that has been read and not logged, because more of it would fit the record.
// Its bytes are only ever appended to, so a copy of the struct stays true.
type heldLine struct{ text, timestamp []byte }

// add takes one of Docker's records, and appends to b those of ours that it completes.
func (l *jsonLines) add(b *batch, at *position, r record, timestamp []byte) {
	ahead, held := &at.Streams[r.stream], &l.held[r.stream]
	switch {
	case at.Skip > 0:
		at.Skip--
		return
	case *ahead >= r.size():
		*ahead -= r.size()
		return
	case *ahead > 0:
		r.content, *ahead = r.content[*ahead:], 0
	}
	switch {
	case len(held.text) > 0:
		held.text = append(held.text, r.content...)
		r.content = held.text
	case l.maxLine == dockerPiece:
		// Docker's own cuts stand, even if it then made a piece longer by replacing bytes that are not UTF-8.
		b.out = appendRecord(b.out, timestamp, r)
		return
	case r.partial:
		r.content = bytes.Clone(r.content)
	}
	if r = l.cut(b, r, timestamp); r.partial {
		*held = heldLine{r.content, bytes.Clone(timestamp)}
	} else {
		b.out, *held = appendRecord(b.out, timestamp, r), heldLine{}
	}
	*ahead = -int64(len(held.text))
}

// cut appends whole pieces of r until the rest fits one record, and returns that rest.
func (l *jsonLines) cut(b *batch, r record, timestamp []byte) record {
	for ; len(r.content) > l.maxLine; r.content = r.content[l.maxLine:] {
		b.out = appendRecord(b.out, timestamp, record{stream: r.stream, partial: true, content: r.content[:l.maxLine]})
	}
	return r
}

// flush appends the unterminated last lines of a container that has ended.
func (l *jsonLines) flush(b *batch, at *position) {
	for stream, held := range l.held {
		if len(held.text) > 0 {
			rest := l.cut(b, record{stream: stream, partial: true, content: held.text}, held.timestamp)
			b.out = appendRecord(b.out, held.timestamp, rest)
			l.held[stream], at.Streams[stream] = heldLine{}, 0
		}
	}
}

// fit drops from the held lines what the position says is logged. It corrects the position by the
// bytes that it expects and that are not held, and returns their number.
func (l *jsonLines) fit(at *position) (missing int64) {
	for stream := range l.held {
		held := &l.held[stream]
		wanted := max(-at.Streams[stream], 0)
		kept := min(wanted, int64(len(held.text)))
		if held.text = held.text[int64(len(held.text))-kept:]; kept == 0 {
			*held = heldLine{}
		}
		at.Streams[stream] += wanted - kept
		missing += wanted - kept
	}
	return missing
}

// recall reads again the lines that an earlier run held at a position, and returns how many of their bytes are gone.
func (l *jsonLines) recall(files spoolFiles, at *position) (lost int64, err error) {
	if min(at.Streams[stdout], at.Streams[stderr]) >= 0 {
		return 0, nil
	}
	err = files[:files.index(at.File)+1].each(func(end position, r record, timestamp []byte) bool {
		if end.File == at.File && end.Offset > at.Offset {
			return false
		}
		if held := &l.held[r.stream]; r.partial {
			held.text = append(held.text, r.content...)
			*held = heldLine{held.text[max(len(held.text)-LineCeiling, 0):], bytes.Clone(timestamp)}
		} else {
			*held = heldLine{}
		}
		return true
	})
	return l.fit(at), err
}
