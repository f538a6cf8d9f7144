package download

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// After a 429 with no Retry-After, the pause starts at firstPause and doubles up to maxPause.
	firstPause = 250 * time.Millisecond
	maxPause   = 2 * time.Second
	// A longer Retry-After is a quota that has run out, which the user should hear of at once.
	maxRetryAfter = 30 * time.Second
)

var (
	errOtherEndpoint = errors.New("another endpoint is to serve this blob")
	errNoRanges      = errors.New("the registry does not serve ranges")
)

// A Transport carries one pull's requests to one endpoint, and to where that redirects them.
type Transport struct {
	Next http.RoundTripper
	// Patient is set for the last endpoint, which is waited for after a 429. containerd's fetcher repeats such a
	// request at once, and then goes on to the next endpoint (retryRequest in core/remotes/docker/resolver.go).
	Patient bool

	// unreachable spares each layer the wait for a mirror that is down. A retry still asks it.
	unreachable atomic.Bool

	mu        sync.Mutex
	pause     time.Duration
	notBefore time.Time
}

// RoundTrip implements http.RoundTripper.
func (t *Transport) RoundTrip(outgoing *http.Request) (*http.Response, error) {
	q, ours := outgoing.Context().Value(requestKey{}).(*request)
	if !ours {
		return t.send(outgoing)
	}
	if err := q.ctx.Err(); err != nil {
		return nil, err
	}
	redirected := outgoing.Response != nil
	if known := q.route.facts(); q.direct && !redirected {
		if known.endpoint != t && (known.endpoint != nil || t.unreachable.Load() && !t.Patient) {
			q.troubled = true
			return nil, errOtherEndpoint
		}
		if known.location != "" {
			return rememberedRedirect(outgoing, known.location), nil
		}
	}
	if q.optional && t.remainingPause() > 0 {
		return nil, q.abandon("the registry asks for a pause")
	}
	response, err := t.sendRange(q, outgoing)
	if err != nil {
		q.troubled = true
		if q.direct && q.route.facts().endpoint == t {
			err = q.abandon(err.Error())
		}
		return nil, err
	}
	if err := t.judge(q, outgoing, response); err != nil {
		_ = response.Body.Close()
		return nil, err
	}
	return response, nil
}

// remembered is the status text of a redirect that no server sent.
const remembered = "307 Remembered Redirect"

// rememberedRedirect has the client follow a location as it did the first time, with the same care for logins.
func rememberedRedirect(outgoing *http.Request, location string) *http.Response {
	return &http.Response{
		Status: remembered, StatusCode: http.StatusTemporaryRedirect, Request: outgoing,
		Header: http.Header{"Location": {location}}, Body: http.NoBody,
	}
}

// sendRange closes the range that containerd's fetcher left open. If the answer is not that range, it asks for the whole blob.
func (t *Transport) sendRange(q *request, outgoing *http.Request) (*http.Response, error) {
	open := cmp.Or(outgoing.Header.Get("Range"), "bytes=0-")
	switch known := q.route.facts(); {
	case known.noRanges && q.optional:
		return nil, errNoRanges
	case known.refusesRanges:
		return t.sendWithoutRange(outgoing)
	case known.noRanges, open == "bytes=0-" && q.end == q.blob.Size:
		return t.send(outgoing)
	}
	ranged := outgoing.Clone(outgoing.Context())
	ranged.Header.Set("Range", open+strconv.FormatInt(q.end-1, 10))
	// A range of an encoded answer counts the encoded bytes.
	ranged.Header.Set("Accept-Encoding", "identity")
	response, err := t.send(ranged)
	if err != nil {
		return nil, err
	}
	switch response.StatusCode {
	case http.StatusPartialContent:
		encoding := cmp.Or(response.Header.Get("Content-Encoding"), "identity")
		if encoding == "identity" && strings.HasPrefix(response.Header.Get("Content-Range"), strings.Replace(open, "=", " ", 1)) {
			return response, nil
		}
	case http.StatusRequestedRangeNotSatisfiable, http.StatusNotImplemented, http.StatusBadRequest:
		if wasRemembered(outgoing) {
			return response, nil
		}
	default:
		return response, nil
	}
	_ = response.Body.Close()
	q.route.rangeNotServed(true)
	if q.optional {
		return nil, errNoRanges
	}
	return t.sendWithoutRange(outgoing)
}

// sendWithoutRange gets the whole blob. containerd's fetcher then skips to where it is.
func (t *Transport) sendWithoutRange(outgoing *http.Request) (*http.Response, error) {
	plain := outgoing.Clone(outgoing.Context())
	plain.Header.Del("Range")
	return t.send(plain)
}

func wasRemembered(outgoing *http.Request) bool {
	for ; outgoing.Response != nil; outgoing = outgoing.Response.Request {
		if outgoing.Response.Status == remembered {
			return true
		}
	}
	return false
}

// judge records what an answer says about the route, and returns an error if the request should end there.
func (t *Transport) judge(q *request, outgoing *http.Request, response *http.Response) error {
	var location string
	if outgoing.Response != nil {
		location = outgoing.URL.String()
	}
	status, reused := response.StatusCode, wasRemembered(outgoing)
	busy := status == http.StatusTooManyRequests || status == http.StatusRequestTimeout || status >= http.StatusInternalServerError
	switch {
	case status < http.StatusMultipleChoices:
		q.route.served(t, location, reused)
		q.whole = status != http.StatusPartialContent || q.route.ignoresRanges()
		if q.whole {
			q.route.rangeNotServed(false)
		}
		if q.whole && q.optional {
			return q.abandon(errNoRanges.Error())
		}
	case status < http.StatusBadRequest:
	case reused:
		if !busy {
			q.route.locationRefused()
		}
		return q.abandon(fmt.Sprint("its location answered ", status))
	case busy && q.optional:
		return q.abandon(fmt.Sprint("the registry answered ", status))
	case status == http.StatusTooManyRequests && retryAfter(response.Header.Get("Retry-After")) > maxRetryAfter:
		q.refused = t.Patient
	case busy, location != "":
		// Another request gets a newly signed location.
		q.troubled = true
	case status != http.StatusUnauthorized:
		// A 401 is followed by a request for a token, which may fail for a moment.
		q.refused = t.Patient
	}
	return nil
}

// send keeps the pause that the endpoint has asked for.
func (t *Transport) send(outgoing *http.Request) (*http.Response, error) {
	if err := sleep(outgoing.Context(), t.remainingPause()); err != nil {
		return nil, err
	}
	response, err := t.Next.RoundTrip(outgoing)
	if failure, found := errors.AsType[*net.OpError](err); outgoing.Response == nil && outgoing.Context().Err() == nil {
		t.unreachable.Store(found && failure.Op == "dial")
	}
	if err != nil || !t.Patient {
		return response, err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if response.StatusCode != http.StatusTooManyRequests {
		t.pause = 0
		return response, nil
	}
	t.pause = min(max(2*t.pause, firstPause), maxPause)
	if wait := max(retryAfter(response.Header.Get("Retry-After")), t.pause); wait <= maxRetryAfter {
		t.notBefore = time.Now().Add(wait)
	}
	return response, nil
}

func (t *Transport) remainingPause() time.Duration {
	t.mu.Lock()
	defer t.mu.Unlock()
	return time.Until(t.notBefore)
}

func retryAfter(header string) time.Duration {
	if seconds, err := strconv.ParseUint(header, 10, 32); err == nil {
		return time.Duration(seconds) * time.Second
	}
	if date, err := http.ParseTime(header); err == nil {
		return time.Until(date)
	}
	return 0
}
