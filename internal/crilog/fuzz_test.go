package crilog

import (
	"bytes"
	"encoding/json"
	"fmt"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/require"
)

// FuzzJSONSpool checks that any bytes become whole records, and that a restart would pass over just those.
func FuzzJSONSpool(f *testing.F) {
	f.Add([]byte(`{"log":"a\u003c\ud83d\ude00\"\n","stream":"stderr","time":"2026-01-01T00:00:00.1Z"}` + "\n"))
	f.Add([]byte(`{"log":"to{"log":"p","stream":"stdout","attrs":{"log":"x","time":"y"},"time":"2026-01-01T00:00:00Z"}` + "\n{"))
	f.Add([]byte(`{"log":"\ud800\u12` + "\n" + `{"log":"\` + "\n\n"))
	f.Fuzz(func(t *testing.T, spool []byte) {
		var b, replay batch
		var at position
		b.transcodeJSON(spool, &jsonLines{maxLine: 2}, new(position))
		for line := range bytes.Lines(b.out) {
			r, ok := parseRecord(line[:len(line)-1])
			require.True(t, ok, "%q", line)
			at.skip(r)
		}
		replay.transcodeJSON(spool, &jsonLines{maxLine: 2}, &at)
		require.LessOrEqual(t, max(at.Streams[stdout], at.Streams[stderr]), int64(0))
		require.Empty(t, replay.out)
	})
}

// FuzzUnquote compares our reading of a JSON string with the standard library's.
func FuzzUnquote(f *testing.F) {
	for _, seed := range []string{`plain`, `\\\"\/\b\f\n\r\t`, `\u0000\ufffd\u2028`, `\ud83d\ude00\ud83d\u0041\ude00`, `\\`, `\x`} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, body string) {
		got, rest, ok := unquote(nil, []byte(body+`"`))
		var want string
		if json.Unmarshal(fmt.Appendf(nil, `"%s"`, body), &want) == nil && utf8.ValidString(body) {
			require.True(t, ok)
			require.Empty(t, rest)
			require.Equal(t, want, string(got))
		}
	})
}

// FuzzPlainSpool checks that records give back both the raw bytes and the place in the spool.
func FuzzPlainSpool(f *testing.F) {
	f.Add([]byte("one\n\ntwo F P\r\n\xff"), uint16(0))
	f.Add([]byte("\nx"), uint16(DefaultMaxLine))
	f.Fuzz(func(t *testing.T, raw []byte, padding uint16) {
		raw = append(bytes.Repeat([]byte("x"), int(padding)), raw...)
		var b batch
		used, full := b.cutLines(raw, []byte("2026-01-01T00:00:00Z"), stderr, DefaultMaxLine, true)
		require.True(t, full || used == len(raw))
		var at position
		var text []byte
		for line := range bytes.Lines(b.out) {
			r, ok := parseRecord(line[:len(line)-1])
			require.True(t, ok)
			require.LessOrEqual(t, len(r.content), DefaultMaxLine)
			at.skip(r)
			if text = append(text, r.content...); !r.partial {
				text = append(text, '\n')
			}
		}
		require.Equal(t, string(raw[:used]), string(text))
		require.Equal(t, [2]int64{stderr: int64(used)}, at.Streams)
	})
}

func FuzzCursor(f *testing.F) {
	f.Add(cursor{Version: countsRecords, Current: checkpoint{LogSize: 1}}.encode())
	f.Add(cursor{Version: countsRecords, Current: checkpoint{LogSize: -1}}.encode())
	f.Fuzz(func(t *testing.T, data []byte) {
		if c, ok := decodeCursor(data); ok {
			require.True(t, bytes.HasPrefix(data, c.encode()))
			require.GreaterOrEqual(t, c.Current.LogSize, int64(0))
		}
	})
}
