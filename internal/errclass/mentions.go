package errclass

import (
	"slices"
	"strings"
)

// Mentions reports whether an error's message holds any of the texts. It is for the faults that a
// daemon gives no status of their own.
func Mentions(err error, texts ...string) bool {
	return err != nil && slices.ContainsFunc(texts, func(text string) bool { return strings.Contains(err.Error(), text) })
}
