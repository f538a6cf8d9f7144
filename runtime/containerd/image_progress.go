package containerd

import (
	"context"
	"io"
	"sync"
	"time"

	"github.com/containerd/containerd/v2/core/remotes"
	"github.com/containerd/containerd/v2/core/transfer"
	imagespec "github.com/opencontainers/image-spec/specs-go/v1"
)

// HeldUpPulls implements backend.ImageStore. The download runs in this process, where only a wait
// for the registry is reported as one, so the daemon has no need to answer.
func (*Backend) HeldUpPulls(context.Context, time.Time) (bool, error) { return false, nil }

// A watchedResolver reports each step of a pull, and whether any is waiting for the registry. If a step
// fails, it says what each endpoint answered.
type watchedResolver struct {
	remotes.Resolver
	report func(waiting bool)

	mu      sync.Mutex
	waiting int
}

func watchResolver(resolver remotes.Resolver, report func(waiting bool)) remotes.Resolver {
	if report == nil {
		report = func(bool) {}
	}
	return &watchedResolver{Resolver: resolver, report: report}
}

func (r *watchedResolver) add(requests int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.waiting += requests
	r.report(r.waiting > 0)
}

// SetOptions passes on the limit on parallel downloads.
func (r *watchedResolver) SetOptions(options ...transfer.ImageResolverOption) {
	if inner, ok := r.Resolver.(remotes.ResolverWithOptions); ok {
		inner.SetOptions(options...)
	}
}

func (r *watchedResolver) Resolve(ctx context.Context, ref string) (string, imagespec.Descriptor, error) {
	r.add(1)
	defer r.add(-1)
	ctx, answers := collectAnswers(ctx)
	name, manifest, err := r.Resolver.Resolve(ctx, ref)
	return name, manifest, answers.explain("the manifest", err)
}

func (r *watchedResolver) Fetcher(ctx context.Context, ref string) (remotes.Fetcher, error) {
	fetcher, err := r.Resolver.Fetcher(ctx, ref)
	if err != nil {
		return nil, err
	}
	return remotes.FetcherFunc(func(ctx context.Context, blob imagespec.Descriptor) (io.ReadCloser, error) {
		r.add(1)
		defer r.add(-1)
		ctx, answers := collectAnswers(ctx)
		body, err := fetcher.Fetch(ctx, blob)
		if err != nil {
			return nil, err
		}
		watched := watchedBody{body, r, blob.Digest.String(), answers}
		if seeker, resumes := body.(io.Seeker); resumes {
			return struct {
				watchedBody
				io.Seeker
			}{watched, seeker}, nil
		}
		return watched, nil
	}), nil
}

type watchedBody struct {
	io.ReadCloser
	resolver *watchedResolver
	digest   string
	answers  *answers
}

func (b watchedBody) Read(buffer []byte) (int, error) {
	b.resolver.add(1)
	defer b.resolver.add(-1)
	// The first read makes the request.
	n, err := b.ReadCloser.Read(buffer)
	return n, b.answers.explain(b.digest, err)
}
