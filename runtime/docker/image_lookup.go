package docker

import (
	"context"
	"errors"
	"io"
	"sync"
	"time"

	"github.com/docker/docker/api/types/events"
	"github.com/docker/docker/api/types/filters"

	"github.com/criserver/criserver/internal/backend"
)

// lookupLife bounds how long a change that bypassed Docker, as with ctr, goes unseen.
const lookupLife = time.Minute

// imageLookups caches what names led to. With the containerd store Docker adds up an image's size on each
// inspect (ImageInspect in moby's daemon/containerd/image_inspect.go), and a pod's start needs two.
//
// An answer is reused only if the daemon has had no image event since. A subscription empties the cache
// at each event, but may lag. So each use also asks Docker to replay the events since the answer, which
// is not enough alone because Docker keeps only the last few.
type imageLookups struct {
	mu sync.Mutex
	// byName is nil unless subscribed.
	byName  map[string]imageLookup
	cleared time.Time
}

type imageLookup struct {
	image *backend.Image
	asked time.Time
}

func imageEvents() filters.Args {
	return filters.NewArgs(filters.Arg("type", string(events.ImageEventType)))
}

// watchImages runs until the subscription or ctx ends.
func (d *daemon) watchImages(ctx context.Context) {
	// Older daemons have no event for some builds, and the classic store is quick.
	if !d.usesContainerdStore() || !d.has(apiCompleteImageEvents) {
		return
	}
	messages, failed := d.api.Events(ctx, events.ListOptions{Since: eventTime(time.Now()), Filters: imageEvents()})
	for {
		d.lookups.reset(map[string]imageLookup{})
		select {
		case <-messages:
		case <-failed:
			d.lookups.reset(nil)
			return
		}
	}
}

// cachedImage returns nil unless an earlier answer for the name still holds.
func (d *daemon) cachedImage(ctx context.Context, name string) *backend.Image {
	earlier := d.lookups.get(name)
	if earlier.image == nil || time.Since(earlier.asked) > lookupLife {
		return nil
	}
	unchanged, _ := ask(d, "image_events", func() (bool, error) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		messages, ended := d.api.Events(ctx, events.ListOptions{Since: eventTime(earlier.asked), Until: eventTime(time.Now()), Filters: imageEvents()})
		select {
		case <-messages:
			return false, nil
		case err := <-ended:
			if errors.Is(err, io.EOF) {
				return true, nil
			}
			return false, err
		}
	})
	if !unchanged {
		return nil
	}
	return earlier.image
}

func (l *imageLookups) get(name string) imageLookup {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.byName[name]
}

func (l *imageLookups) put(name string, lookup imageLookup) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.byName != nil && lookup.asked.After(l.cleared) {
		l.byName[name] = lookup
	}
}

// drop is for a name that the daemon has denied, perhaps ahead of its event.
func (l *imageLookups) drop(name string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(l.byName, name)
}

func (l *imageLookups) reset(byName map[string]imageLookup) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.byName, l.cleared = byName, time.Now()
}
