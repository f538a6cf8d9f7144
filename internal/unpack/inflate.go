package unpack

import (
	"bufio"
	"context"
	"io"
	"sync"

	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/containerd/v2/pkg/archive/compression"
	"github.com/klauspost/compress/zstd"
	"github.com/klauspost/readahead"
)

// Before the inflater, and again after it, are this many buffers of this size.
const (
	buffers    = 4
	bufferSize = 256 << 10
)

// inflate goes by the first bytes, as the daemon does, because media types are often wrong.
func inflate(ctx context.Context, mediaType string, blob io.Reader) (io.ReadCloser, error) {
	if kind, _ := images.DiffCompression(ctx, mediaType); kind == "" {
		return io.NopCloser(blob), nil
	}
	buffered := bufio.NewReader(blob)
	// An error here comes again from the next read.
	if magic, _ := buffered.Peek(10); compression.DetectCompression(magic) != compression.Zstd {
		// This uses igzip or unpigz where the node has one.
		return compression.DecompressStream(buffered)
	}
	// containerd's own decoder keeps several times the memory.
	decoder, err := zstd.NewReader(buffered, zstd.WithDecoderConcurrency(1))
	if err != nil {
		return nil, err
	}
	return decoder.IOReadCloser(), nil
}

// A stage reads ahead on a goroutine of its own. Close waits for that, so the source must have ended or be closed.
type stage struct {
	// mu is for igzip and unpigz: the goroutine that feeds them may still read after their own Close.
	mu    sync.Mutex
	ahead io.ReadCloser
}

func newStage(source io.Reader) *stage {
	// It fails only for sizes below one.
	ahead, _ := readahead.NewReaderSize(source, buffers, bufferSize)
	return &stage{ahead: ahead}
}

func (s *stage) Read(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.ahead.Read(p)
}

func (s *stage) Close() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.ahead.Close()
}
