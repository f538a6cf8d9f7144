package convert

import (
	"bytes"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/pelletier/go-toml/v2/unstable"
)

// These functions edit a valid TOML text in place. To decode and encode it would lose its comments and its order.

// span is a part of the text.
type span struct{ start, end int }

// item is a string in a list.
type item struct {
	span
	value string
}

// findTopKey returns the place of a key above the first table, and the strings in its list.
func findTopKey(text []byte, name string) (key span, items []item, found bool) {
	body := bytes.TrimPrefix(text, []byte(byteOrderMark))
	place := func(node *unstable.Node) span {
		start := len(text) - len(body) + int(node.Raw.Offset)
		return span{start, start + int(node.Raw.Length)}
	}
	var parser unstable.Parser
	for parser.Reset(body); parser.NextExpression() && parser.Expression().Kind == unstable.KeyValue; {
		parts := parser.Expression().Key()
		if parts.Next(); !parts.IsLast() || !strings.EqualFold(string(parts.Node().Data), name) {
			continue
		}
		for children := parser.Expression().Value().Children(); children.Next(); {
			items = append(items, item{place(children.Node()), string(children.Node().Data)})
		}
		return place(parts.Node()), items, true
	}
	return span{}, nil, false
}

// addItem puts value first in the list, which it adds if need be: below the version, or else at the top.
func addItem(text []byte, list, value string) []byte {
	newline := "\n"
	if bytes.Contains(text, []byte("\r\n")) {
		newline = "\r\n"
	}
	insert := func(at int, added string) []byte { return slices.Concat(text[:at], []byte(added), text[at:]) }
	if key, items, found := findTopKey(text, list); found {
		open := key.end + bytes.IndexByte(text[key.end:], '[') + 1
		if len(items) == 0 {
			return insert(open, strconv.Quote(value))
		}
		first := items[0].start
		if indent := text[bytes.LastIndexByte(text[:first], '\n')+1 : first]; len(bytes.TrimSpace(indent)) == 0 {
			// One item to a line. The new one goes above any comment on the first.
			at := open + bytes.IndexByte(text[open:], '\n') + 1
			return insert(at, string(indent)+strconv.Quote(value)+","+newline)
		}
		return insert(first, strconv.Quote(value)+", ")
	}
	line := fmt.Sprintf("%s = [%q]%s", list, value, newline)
	version, _, found := findTopKey(text, "version")
	if !found {
		return insert(len(text)-len(bytes.TrimPrefix(text, []byte(byteOrderMark))), line)
	}
	if end := bytes.IndexByte(text[version.end:], '\n'); end >= 0 {
		return insert(version.end+end+1, line)
	}
	return insert(len(text), newline+line)
}

// nextComma matches up to the comma after an item, which may be on a later line, and the spaces after it.
var nextComma = regexp.MustCompile(`^((?:\s|#[^\n]*\n)*), *`)

// removeItems takes each matching string out of the list, with the comma after it.
func removeItems(text []byte, list string, matches func(string) bool) []byte {
	_, items, _ := findTopKey(text, list)
	for _, item := range slices.Backward(items) {
		if matches(item.value) {
			text = slices.Concat(text[:item.start], nextComma.ReplaceAll(text[item.end:], []byte("$1")))
		}
	}
	return text
}
