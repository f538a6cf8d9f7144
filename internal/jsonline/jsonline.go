// Package jsonline says on which line of a file encoding/json found a fault.
package jsonline

import (
	"bytes"
	"encoding/json"
	"errors"
)

// Of returns the line of text that err is about, if it has a place.
func Of(text []byte, err error) (line int, found bool) {
	var read int64
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		read = syntax.Offset
	} else if mismatch, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		read = mismatch.Offset
	} else {
		return 0, false
	}
	// The last byte read is the bad one, and may itself be a line's end.
	return 1 + bytes.Count(text[:min(max(read-1, 0), int64(len(text)))], []byte("\n")), true
}
