package unpack

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/containerd/v2/core/remotes"
	"github.com/containerd/containerd/v2/pkg/archive/compression"
	"github.com/containerd/errdefs"
	"github.com/klauspost/compress/zstd"
	"github.com/klauspost/readahead"
	"github.com/opencontainers/go-digest"
	imagespec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/criserver/criserver/internal/backend"
)

// Between the download and the inflater, and again before the extraction, are this many buffers of this size.
const (
	buffers    = 4
	bufferSize = 256 << 10
)

// fill writes a layer's files, verifies them, and waits until they are on the disk.
func (p *pull) fill(ctx context.Context, l *layer, to target, slot *slot) error {
	disk, err := openDisk(to.dir)
	if err != nil {
		return err
	}
	defer disk.close()
	if err := p.stream(ctx, l, to, disk); err != nil {
		return err
	}
	slot.release()
	defer p.Meter.Begin(backend.StageSync)()
	return disk.sync(ctx)
}

// stream runs a layer's pipeline. If that ends with errAgain, the blob has been stored all the same.
func (p *pull) stream(ctx context.Context, l *layer, to target, disk *disk) error {
	downloading, stop := context.WithCancel(ctx)
	defer stop()
	reader, writer := io.Pipe()
	downloaded := make(chan error, 1)
	go func() {
		err := p.download(downloading, l.blob, writer)
		writer.CloseWithError(err)
		downloaded <- err
	}()
	err := p.inflateAndExtract(ctx, l, reader, to, disk)
	// A damaged blob shows first as a fault of its gzip or tar. Its digest says more, but is not worth a long download.
	if err != nil && !errors.Is(err, errAgain) && l.blob.Size > worthFinishing {
		stop()
	}
	if failure := <-downloaded; failure != nil && (err == nil || downloading.Err() == nil || ctx.Err() != nil) {
		return failure
	}
	return err
}

const worthFinishing = 32 << 20

// download stores a blob, which the daemon verifies, and writes all its bytes to copyTo unless that is nil.
// If copyTo stops taking them, the download goes on.
func (p *pull) download(ctx context.Context, blob imagespec.Descriptor, copyTo io.Writer) error {
	key := "blob " + blob.Digest.String()
	if err := p.locks.Lock(ctx, key); err != nil {
		return err
	}
	fetcher := &copyingFetcher{Fetcher: p.Fetcher, copyTo: copyTo}
	err := remotes.Fetch(ctx, p.Content, fetcher, blob)
	if errdefs.IsAlreadyExists(err) {
		err = nil
	} else if err != nil {
		p.abort(ctx, blob)
	}
	p.locks.Unlock(key)
	if err != nil {
		return err
	}
	if copyTo == nil || fetcher.copied == blob.Size {
		return nil
	}
	// The daemon had the blob.
	stored, err := p.Content.ReaderAt(ctx, blob)
	if err != nil {
		return err
	}
	defer stored.Close()
	// Each read is a request.
	rest := io.NewSectionReader(stored, fetcher.copied, blob.Size-fetcher.copied)
	if _, err = io.CopyBuffer(copyTo, rest, make([]byte, bufferSize)); errors.Is(err, io.ErrClosedPipe) {
		return nil
	}
	return err
}

// abort drops a partial blob. The next pull would otherwise build on its bytes, which may be what was wrong.
func (p *pull) abort(ctx context.Context, blob imagespec.Descriptor) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), undoTimeout)
	defer cancel()
	_ = p.Content.Abort(ctx, remotes.MakeRefKey(ctx, blob))
}

// A copyingFetcher copies what it fetches. Its body cannot seek, so where the daemon has a part of the blob from an
// earlier pull, containerd's library reads past that part, and the copy is still whole.
type copyingFetcher struct {
	remotes.Fetcher
	copyTo io.Writer
	copied int64
}

func (f *copyingFetcher) Fetch(ctx context.Context, blob imagespec.Descriptor) (io.ReadCloser, error) {
	body, err := f.Fetcher.Fetch(ctx, blob)
	if err != nil || f.copyTo == nil {
		return body, err
	}
	return struct {
		io.Reader
		io.Closer
	}{io.TeeReader(body, f), body}, nil
}

func (f *copyingFetcher) Write(data []byte) (int, error) {
	// The only error is that the pipe's reader has left.
	_, _ = f.copyTo.Write(data)
	f.copied += int64(len(data))
	return len(data), nil
}

// inflateAndExtract closes blob.
func (p *pull) inflateAndExtract(ctx context.Context, l *layer, blob *io.PipeReader, to target, disk *disk) error {
	defer p.Meter.Begin(backend.StageUnpack)()
	// Each stage waits for its goroutine when it is closed, and that may be reading from the pipe.
	var stages []io.Closer
	defer func() {
		_ = blob.Close()
		for i := range stages {
			_ = stages[len(stages)-1-i].Close()
		}
	}()
	compressed, err := readahead.NewReaderSize(blob, buffers, bufferSize)
	if err != nil {
		return err
	}
	stages = append(stages, compressed)
	inflater, err := inflate(ctx, l.blob.MediaType, compressed)
	if err != nil {
		return fmt.Errorf("inflate it: %w", err)
	}
	stages = append(stages, inflater)
	inflated, err := readahead.NewReaderSize(io.TeeReader(inflater, progress{p.Meter, disk}), buffers, bufferSize)
	if err != nil {
		return err
	}
	stages = append(stages, inflated)
	// The inflater is the slowest stage, so the digest is computed after it.
	digester := digest.Canonical.Digester()
	tar := io.TeeReader(inflated, digester.Hash())
	if disk.entries, err = extract(ctx, to, tar); err != nil {
		return err
	}
	// The digest covers what follows the archive's end.
	if _, err := io.Copy(io.Discard, tar); err != nil {
		return fmt.Errorf("inflate it: %w", err)
	}
	if found := digester.Digest(); found != l.diffID {
		return fmt.Errorf("its content has the diff ID %s, but the image's configuration says %s", found, l.diffID)
	}
	return nil
}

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

// progress counts inflated bytes.
type progress struct {
	meter backend.PullMeter
	disk  *disk
}

func (p progress) Write(data []byte) (int, error) {
	p.meter.Advance(backend.StageUnpack, int64(len(data)))
	p.disk.wrote(len(data))
	return len(data), nil
}
