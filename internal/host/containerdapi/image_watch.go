package containerdapi

import (
	"context"
	"sync"

	"github.com/containerd/containerd/v2/core/images"
	"golang.org/x/sync/semaphore"
)

// An ImageIndex holds a copy of a namespace's image records. An ImageWatch makes one call at a time.
type ImageIndex interface {
	// Put adds or replaces a record, which may be unchanged.
	Put(ctx context.Context, record images.Image) error
	Delete(name string)
}

// An ImageWatch keeps an ImageIndex equal to the daemon's records without a list for each lookup:
// even a filtered list reads every record in the daemon.
//
// An event only names a record to read again. Whenever events may have been missed, all are read again.
type ImageWatch struct {
	client *Client
	index  ImageIndex

	// updating is held from a read until the index has its result, so an old answer never replaces a newer one.
	updating *semaphore.Weighted
	// indexed has the names that the index was given. updating guards it.
	indexed map[string]struct{}

	mu     sync.Mutex
	events *imageEvents
}

// WatchImages does not contact the daemon. The watch subscribes when it is first used, and ends with the client.
func (c *Client) WatchImages(index ImageIndex) *ImageWatch {
	return &ImageWatch{client: c, index: index, updating: semaphore.NewWeighted(1), indexed: map[string]struct{}{}}
}

// Sync gives the index every change that any client had finished when it was called. That takes one
// request, and one more for each changed record.
//
// wanted is the name that the caller is about to look up, or empty. On a daemon that changes some records
// without an event, it alone is sure to be current.
func (w *ImageWatch) Sync(ctx context.Context, wanted string) error {
	events := w.subscription()
	caughtUp := events.catchUp(ctx)
	if err := ctx.Err(); err != nil {
		return err
	}
	if !caughtUp {
		events.markAll()
	}
	if wanted != "" && events.incomplete.Load() {
		events.mark(wanted)
	}
	return w.update(ctx, events)
}

// Relist reads every record again, and so depends on no event.
func (w *ImageWatch) Relist(ctx context.Context) error {
	events := w.subscription()
	events.markAll()
	return w.update(ctx, events)
}

// Reread reads one record again.
func (w *ImageWatch) Reread(ctx context.Context, name string) error {
	events := w.subscription()
	events.mark(name)
	return w.update(ctx, events)
}

func (w *ImageWatch) subscription() *imageEvents {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.events == nil || w.events.hasEnded() {
		w.events = followImageEvents(w.client)
	}
	return w.events
}

func (w *ImageWatch) update(ctx context.Context, events *imageEvents) (err error) {
	if err := w.updating.Acquire(ctx, 1); err != nil {
		return err
	}
	defer w.updating.Release(1)
	if names, all := events.takeMarked(); all {
		err = w.readAll(ctx)
	} else {
		err = w.readEach(ctx, names)
	}
	if err != nil {
		// Other callers may be waiting for the names that this one took.
		events.markAll()
	}
	return err
}

func (w *ImageWatch) readAll(ctx context.Context) error {
	records, err := w.client.ImageService().List(ctx)
	if err != nil {
		return Failure("list images", err)
	}
	listed := make(map[string]bool, len(records))
	for _, record := range records {
		listed[record.Name] = true
		if err := w.put(ctx, record); err != nil {
			return err
		}
	}
	for name := range w.indexed {
		if !listed[name] {
			w.delete(name)
		}
	}
	return nil
}

func (w *ImageWatch) readEach(ctx context.Context, names []string) error {
	// Deletions come last, or a reader could miss an image that has only been renamed.
	var gone []string
	for _, name := range names {
		record, err := w.client.ImageService().Get(ctx, name)
		if IsNotFound(err) {
			gone = append(gone, name)
			continue
		}
		if err != nil {
			return Failure("read image "+name, err)
		}
		if err := w.put(ctx, record); err != nil {
			return err
		}
	}
	for _, name := range gone {
		w.delete(name)
	}
	return nil
}

func (w *ImageWatch) put(ctx context.Context, record images.Image) error {
	w.indexed[record.Name] = struct{}{}
	return w.index.Put(ctx, record)
}

func (w *ImageWatch) delete(name string) {
	delete(w.indexed, name)
	w.index.Delete(name)
}
