// Package batch cuts a list into pieces that each fit a gRPC message.
package batch

import "google.golang.org/protobuf/proto"

const (
	// maxBytes is under gRPC's default receive limit of 4 MiB, so any client can read a batch.
	maxBytes = 3 << 20
	// itemOverhead covers an item's tag and length.
	itemOverhead = 8
)

// Send calls send with consecutive, non-empty runs of items. An oversized item goes alone.
func Send[T proto.Message](items []T, send func([]T) error) error {
	start, bytes := 0, 0
	for i, item := range items {
		size := proto.Size(item) + itemOverhead
		if i > start && bytes+size > maxBytes {
			if err := send(items[start:i]); err != nil {
				return err
			}
			start, bytes = i, 0
		}
		bytes += size
	}
	if start == len(items) {
		return nil
	}
	return send(items[start:])
}
