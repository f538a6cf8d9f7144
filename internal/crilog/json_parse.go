package crilog

import (
	"bytes"
	"encoding/json"
	"strconv"
	"unicode/utf16"
	"unicode/utf8"
)

// Docker writes {"log":"…","stream":"…","attrs":{…},"time":"…"} in this order, with attrs optional
// (MarshalJSONBuf in moby's daemon/logger/jsonfilelog/jsonlog/jsonlogbytes.go). Reading just that shape is
// over ten times cheaper than encoding/json, and every line that a container prints comes through here.
const (
	jsonLog    = `{"log":"`
	jsonStream = `,"stream":"`
	jsonAttrs  = `,"attrs":`
	jsonTime   = `,"time":"`
	jsonEnd    = `"}`
)

// parseJSONLine finds the record that ends a line, and says how many bytes before it are damaged:
// on a full disk Docker writes part of a record, and later appends the next to the same line
// (WriteLogEntry in moby's daemon/logger/loggerutils/logfile.go). The record is valid until b is next used.
func (b *batch) parseJSONLine(line []byte) (r record, timestamp []byte, damaged int, ok bool) {
	for {
		if r, timestamp, ok = b.parseJSON(line[damaged:]); ok {
			return r, timestamp, damaged, true
		}
		next := bytes.Index(line[min(damaged+1, len(line)):], []byte(jsonLog))
		if next < 0 {
			return record{}, nil, len(line), false
		}
		damaged += 1 + next
	}
}

func (b *batch) parseJSON(line []byte) (r record, timestamp []byte, ok bool) {
	rest, ok := bytes.CutPrefix(line, []byte(jsonLog))
	if !ok {
		return r, nil, false
	}
	if b.scratch, rest, ok = unquote(b.scratch[:0], rest); !ok {
		return r, nil, false
	}
	content, full := bytes.CutSuffix(b.scratch, []byte("\n"))
	if rest, ok = bytes.CutPrefix(rest, []byte(jsonStream)); !ok || bytes.IndexByte(content, '\n') >= 0 {
		return r, nil, false
	}
	name, rest, _ := bytes.Cut(rest, []byte(`"`))
	stream, ok := streamNamed(name)
	if !ok {
		return r, nil, false
	}
	if attrs, found := bytes.CutPrefix(rest, []byte(jsonAttrs)); found {
		end := bytes.LastIndex(attrs, []byte(jsonTime))
		if end < 0 || !json.Valid(attrs[:end]) {
			return r, nil, false
		}
		rest = attrs[end:]
	}
	rest, timed := bytes.CutPrefix(rest, []byte(jsonTime))
	timestamp, ended := bytes.CutSuffix(rest, []byte(jsonEnd))
	return record{stream: stream, partial: !full, content: content}, timestamp, timed && ended && isTimestamp(timestamp)
}

func isTimestamp(text []byte) bool {
	for _, c := range text {
		if (c < '0' || c > '9') && c != '-' && c != ':' && c != '.' && c != 'T' && c != 'Z' && c != '+' {
			return false
		}
	}
	return len(text) >= len("2006-01-02T15:04:05Z")
}

var escapes = [256]byte{'"': '"', '\\': '\\', '/': '/', 'b': '\b', 'f': '\f', 'n': '\n', 'r': '\r', 't': '\t'}

// unquote appends a JSON string, whose opening quote is already read, and returns what follows it.
func unquote(out, in []byte) (text, rest []byte, ok bool) {
	quote := -1
	for {
		if quote < 0 {
			if quote = bytes.IndexByte(in, '"'); quote < 0 {
				return out, nil, false
			}
		}
		plain := bytes.IndexByte(in[:quote], '\\')
		if plain < 0 {
			return append(out, in[:quote]...), in[quote+1:], true
		}
		out = append(out, in[:plain]...)
		length := 2
		if c := escapes[in[plain+1]]; c != 0 {
			out = append(out, c)
		} else {
			var r rune
			if r, length = unescapeRune(in[plain:]); length == 0 {
				return out, nil, false
			}
			out = utf8.AppendRune(out, r)
		}
		in, quote = in[plain+length:], quote-plain-length
	}
}

// unescapeRune reads \uXXXX, or a surrogate pair of them. The length is zero if there is none.
func unescapeRune(in []byte) (r rune, length int) {
	first, ok := codeUnit(in)
	if !ok {
		return 0, 0
	}
	if utf16.IsSurrogate(first) {
		second, _ := codeUnit(in[6:])
		if pair := utf16.DecodeRune(first, second); pair != utf8.RuneError {
			return pair, 12
		}
	}
	return first, 6
}

func codeUnit(in []byte) (rune, bool) {
	if len(in) < 6 || in[0] != '\\' || in[1] != 'u' {
		return 0, false
	}
	unit, err := strconv.ParseUint(string(in[2:6]), 16, 16)
	return rune(unit), err == nil
}
