package jsonline

import (
	"encoding/json"
	"io"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestOf(t *testing.T) {
	for text, want := range map[string]int{
		"":                         1,
		"{\n\"name\": \"a\",\n}":   3,
		"{\r\n\"name\": 7\r\n}":    2,
		"{\n\"name\": \"open\n}\n": 2,
	} {
		line, found := Of([]byte(text), json.Unmarshal([]byte(text), new(struct{ Name string })))
		assert.True(t, found, text)
		assert.Equal(t, want, line, text)
	}
	_, found := Of(nil, io.EOF)
	assert.False(t, found)
}
