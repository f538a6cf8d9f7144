package unpack

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/opencontainers/go-digest"

	"github.com/criserver/criserver/internal/backend"
)

// worthFinishing is the largest blob that is downloaded to its end after its unpack has failed. A damaged blob shows
// first as a fault of its gzip or tar, and its digest says more.
const worthFinishing = 32 << 20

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
		// In this order, a download's failure is known by the time that the unpack fails for it.
		downloaded <- err
		writer.CloseWithError(err)
	}()
	err := p.inflateAndExtract(ctx, l, reader, to, disk)
	stopped := err != nil && !errors.Is(err, errAgain) && l.blob.Size > worthFinishing && len(downloaded) == 0
	if stopped {
		stop()
	}
	if failure := <-downloaded; failure != nil && !stopped {
		return failure
	}
	return err
}

// inflateAndExtract closes blob.
func (p *pull) inflateAndExtract(ctx context.Context, l *layer, blob *io.PipeReader, to target, disk *disk) error {
	defer p.Meter.Begin(backend.StageUnpack)()
	compressed := newStage(blob)
	defer compressed.Close()
	defer blob.Close()
	inflater, err := inflate(ctx, l.blob.MediaType, compressed)
	if err != nil {
		return fmt.Errorf("inflate it: %w", err)
	}
	defer inflater.Close()
	inflated := newStage(io.TeeReader(inflater, progress{ctx, p.Meter, disk}))
	defer inflated.Close()
	// This runs first, so that no stage is left waiting for the registry.
	defer blob.Close()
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

// progress counts inflated bytes, and ends a cancelled pull that is inside a large file.
type progress struct {
	ctx   context.Context
	meter backend.PullMeter
	disk  *disk
}

func (p progress) Write(data []byte) (int, error) {
	p.meter.Advance(backend.StageUnpack, int64(len(data)))
	p.disk.wrote(len(data))
	return len(data), p.ctx.Err()
}
