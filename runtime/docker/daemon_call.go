package docker

import (
	"context"
	"errors"
	"io"
	"net"
	"time"

	"github.com/containerd/errdefs"
	"github.com/docker/docker/client"

	"github.com/criserver/criserver/internal/errclass"
)

// ask makes one request, times it, and gives its error a class.
func ask[T any](d *daemon, operation string, request func() (T, error)) (T, error) {
	began := time.Now()
	answer, err := request()
	err = classify(err)
	if d.observe != nil {
		d.observe(operation, time.Since(began), err)
	}
	return answer, err
}

// tell is ask for a request without an answer.
func tell(d *daemon, operation string, request func() error) error {
	_, err := ask(d, operation, func() (struct{}, error) { return struct{}{}, request() })
	return err
}

// askOrUndo is ask for a request that the daemon finishes even if its caller leaves. It returns
// when ctx ends, and undoes an answer that comes later.
func askOrUndo[T any](ctx context.Context, d *daemon, operation string, request func(context.Context) (T, error), undo func(T)) (T, error) {
	type result struct {
		answer T
		err    error
	}
	var none T
	if err := ctx.Err(); err != nil {
		return none, err
	}
	done := make(chan result)
	go func() {
		answer, err := ask(d, operation, func() (T, error) { return request(context.WithoutCancel(ctx)) })
		select {
		case done <- result{answer, err}:
		case <-ctx.Done():
			if err == nil {
				undo(answer)
			}
		}
	}()
	select {
	case r := <-done:
		return r.answer, r.err
	case <-ctx.Done():
		return none, ctx.Err()
	}
}

func classify(err error) error {
	if err == nil || errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded) {
		return err
	}
	_, brokenSocket := errors.AsType[*net.OpError](err)
	switch {
	case client.IsErrConnectionFailed(err), brokenSocket, errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
		return errclass.Unavailable.Wrap(err)
	case errclass.Mentions(err, "no space left on device", "disk quota exceeded"):
		return errclass.Exhausted.Wrap(err)
	case errdefs.IsNotFound(err):
		return errclass.NotFound.Wrap(err)
	case errdefs.IsInvalidArgument(err):
		return errclass.Invalid.Wrap(err)
	case errdefs.IsConflict(err):
		return errclass.WrongState.Wrap(err)
	case errdefs.IsNotImplemented(err):
		return errclass.Unsupported.Wrap(err)
	}
	return err
}

// missingBesides recognises a "not found" that is about something other than the container with this ID.
func missingBesides(err error, id string) bool {
	return errors.Is(err, errclass.NotFound) && !errclass.Mentions(err, "No such container: "+id)
}

// unsupported refuses a CRI field that no Docker can honour.
func unsupported(field, reason string) error {
	return errclass.Unsupported.Errorf("%s: %s; use the containerd backend", field, reason)
}

// tooOld refuses a CRI field that a newer Docker can honour.
func (d *daemon) tooOld(field, needs string) error {
	return errclass.Unsupported.Errorf("%s: this node has Docker %s (API %s); use %s, or the containerd backend", field, d.info.ServerVersion, d.version, needs)
}
