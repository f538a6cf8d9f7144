package rpc

import "google.golang.org/protobuf/proto"

const (
	// maxBatchBytes is under gRPC's default receive limit of 4 MiB, so any client can read a batch.
	maxBatchBytes = 3 << 20
	// itemOverhead covers an item's tag and length.
	itemOverhead = 8
)

// SendBatches calls send with consecutive, non-empty runs of items. An oversized item goes alone.
func SendBatches[T proto.Message](items []T, send func([]T) error) error {
	start, bytes := 0, 0
	for i, item := range items {
		size := proto.Size(item) + itemOverhead
		if i > start && bytes+size > maxBatchBytes {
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
