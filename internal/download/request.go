package download

import (
	"context"
	"fmt"
	"io"
	"sync"

	"github.com/containerd/containerd/v2/core/remotes"
	imagespec "github.com/opencontainers/image-spec/specs-go/v1"
)

// A request is one attempt at a range. containerd's fetcher can only seek, so the request travels in the context to
// the Transport, which sets the range's end and writes back what it saw. All that happens inside Read.
type request struct {
	ctx      context.Context
	cancel   context.CancelFunc
	registry remotes.Fetcher
	blob     imagespec.Descriptor
	route    *route
	body     io.ReadCloser

	start, end int64
	// direct is set to go straight to where the blob's last range came from.
	direct bool
	// optional is set if the request should fail at once where another would wait or be repeated.
	optional bool

	// whole is set if the answer runs to the end of the blob.
	whole bool
	// refused is set if the last endpoint has said no for good, and troubled if any has had a fault that may pass.
	refused, troubled bool
}

// mayPass reports whether another request could do better than this one, which has failed.
func (q *request) mayPass() bool { return q.troubled || !q.refused }

type requestKey struct{}

func (r *reader) newRequest(start, end int64) *request {
	q := &request{registry: r.registry, blob: r.blob, route: &r.route, start: start, end: end}
	q.ctx, q.cancel = context.WithCancel(context.WithValue(r.ctx, requestKey{}, q))
	return q
}

func (q *request) Read(p []byte) (int, error) {
	if q.body == nil {
		if err := q.open(); err != nil {
			return 0, err
		}
	}
	return q.body.Read(p)
}

func (q *request) open() (err error) {
	if q.body, err = q.registry.Fetch(q.ctx, q.blob); err != nil || q.start == 0 {
		return err
	}
	seeker, seeks := q.body.(io.Seeker)
	if !seeks {
		return fmt.Errorf("the download of %s cannot be resumed", q.blob.Digest)
	}
	_, err = seeker.Seek(q.start, io.SeekStart)
	return err
}

// abandon keeps containerd's fetcher from trying again, or elsewhere.
func (q *request) abandon(reason string) error {
	q.cancel()
	return fmt.Errorf("a range of %s was given up: %s", q.blob.Digest, reason)
}

func (q *request) close() {
	if q.body != nil {
		_ = q.body.Close()
	}
	q.cancel()
}

// A route is what the requests for one blob have learnt. Without it each range would ask every mirror that
// lacks the blob, and cost the registry a redirect.
type route struct {
	mu sync.Mutex
	routeFacts
}

type routeFacts struct {
	// endpoint served the last range, and location, if set, is where it redirected to.
	endpoint *Transport
	location string
	// reused is set once a location has served a second time. singleUse is set if the first one did not.
	reused, singleUse bool
	// noRanges is set if the registry does not serve ranges, and refusesRanges if it fails a request that has one.
	noRanges, refusesRanges bool
}

func (r *route) facts() routeFacts {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.routeFacts
}

func (r *route) ignoresRanges() bool { return r.facts().noRanges }

func (r *route) rangeNotServed(refused bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.noRanges, r.refusesRanges = true, r.refusesRanges || refused
}

func (r *route) served(endpoint *Transport, location string, reused bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.endpoint, r.reused = endpoint, r.reused || reused
	if !reused && !r.singleUse {
		r.location = location
	}
}

// locationRefused forgets a signed URL that has expired.
func (r *route) locationRefused() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.location, r.singleUse = "", !r.reused
}
