package unpack

import (
	"context"
	"errors"
	"io"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/remotes"
	"github.com/containerd/errdefs"
	imagespec "github.com/opencontainers/image-spec/specs-go/v1"
)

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
	}
	DropIfFailed(ctx, p.Content, blob, err)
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

// DropIfFailed drops what a download that ended with err has stored. The next pull would otherwise build on those
// bytes, which may be what was wrong.
func DropIfFailed(ctx context.Context, store content.IngestManager, blob imagespec.Descriptor, err error) {
	// Unavailable means that the bytes are another client's.
	if err == nil || errdefs.IsUnavailable(err) {
		return
	}
	ctx, cancel := detach(ctx)
	defer cancel()
	_ = store.Abort(ctx, remotes.MakeRefKey(ctx, blob))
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
