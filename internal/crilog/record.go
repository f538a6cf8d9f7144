package crilog

import (
	"bytes"
	"sync"
)

const (
	// DefaultMaxLine is the usual longest content of one record. A longer line is cut into partial records.
	DefaultMaxLine = 16 << 10
	// LineCeiling holds under any setting. A record is in memory whole, here and in kubelet, so a
	// container that never ends its line could otherwise exhaust the node's.
	LineCeiling = 16 << 20
	// longestRecord leaves room for the timestamp and the tags.
	longestRecord = LineCeiling + 1<<10
	// dockerPiece is where Docker cuts a line (defaultBufSize in moby's daemon/logger/copier.go).
	dockerPiece = 16 << 10
	// readSize holds Docker's longest record: a whole piece, with every byte escaped as six.
	readSize = 128 << 10
	// writeSize ends a batch, so that a spool of empty lines cannot inflate its buffer.
	writeSize = 192 << 10

	timeLayout = "2006-01-02T15:04:05.000000000Z07:00"
	tagFull    = 'F'
	tagPartial = 'P'
)

// The streams index streamNames and every pair that follows it.
const (
	stdout = iota
	stderr
)

var streamNames = [2]string{"stdout", "stderr"}

// record is one line of a CRI log: "TIME STREAM TAG CONTENT".
type record struct {
	stream  int
	partial bool
	content []byte
}

// size is how many bytes of output the record stands for.
func (r record) size() int64 {
	if r.partial {
		return int64(len(r.content))
	}
	return int64(len(r.content)) + 1
}

// parseRecord reads a line without its newline.
func parseRecord(line []byte) (record, bool) {
	_, rest, _ := bytes.Cut(line, []byte(" "))
	name, rest, _ := bytes.Cut(rest, []byte(" "))
	stream, known := streamNamed(name)
	if !known || len(rest) < 2 || rest[1] != ' ' || (rest[0] != tagFull && rest[0] != tagPartial) {
		return record{}, false
	}
	return record{stream: stream, partial: rest[0] == tagPartial, content: rest[2:]}, true
}

func streamNamed(name []byte) (int, bool) {
	if string(name) == streamNames[stderr] {
		return stderr, true
	}
	return stdout, string(name) == streamNames[stdout]
}

func appendRecord(out, timestamp []byte, r record) []byte {
	tag := byte(tagFull)
	if r.partial {
		tag = tagPartial
	}
	out = append(append(out, timestamp...), ' ')
	out = append(append(out, streamNames[r.stream]...), ' ', tag, ' ')
	return append(append(out, r.content...), '\n')
}

// batch is the memory for one read and one write. An idle follower holds none.
type batch struct {
	in, out, scratch []byte
	// lost counts spooled bytes that the batch passed over because they are damaged or gone.
	lost int64
}

var batches = sync.Pool{New: func() any { return &batch{in: make([]byte, readSize)} }}

func takeBatch() *batch {
	b, _ := batches.Get().(*batch)
	b.out, b.lost = b.out[:0], 0
	return b
}

func (b *batch) release() {
	if cap(b.out) > 4*writeSize {
		b.out = nil // One long line must not leave every batch that large.
	}
	batches.Put(b)
}
