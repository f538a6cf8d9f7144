package containerd

import (
	"context"
	"io"
	"sync"
	"time"

	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/containerd/v2/core/remotes"
	imagespec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/download"
)

// HeldUpPulls implements backend.ImageStore. The download runs in this process, where only a wait
// for the registry is reported as one, so the daemon has no need to answer.
func (*Backend) HeldUpPulls(context.Context, time.Time) (bool, error) { return false, nil }

// A watchedResolver fetches layers through the node's pool. It reports each step of a pull, and whether any is
// waiting for the registry. If a step fails, it says what each endpoint answered.
type watchedResolver struct {
	remotes.Resolver
	pool   *download.Pool
	report func(waiting bool)
	meter  backend.PullMeter

	mu      sync.Mutex
	waiting int
}

func (b *Backend) watchResolver(resolver remotes.Resolver, pull backend.Pull) *watchedResolver {
	pull = pull.WithDefaults()
	return &watchedResolver{Resolver: resolver, pool: b.downloads, report: pull.Progress, meter: pull.Meter}
}

func (r *watchedResolver) add(requests int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.waiting += requests
	r.report(r.waiting > 0)
}

func (r *watchedResolver) Resolve(ctx context.Context, ref string) (string, imagespec.Descriptor, error) {
	defer r.meter.Begin(backend.StageResolve)()
	r.add(1)
	defer r.add(-1)
	ctx, answers := collectAnswers(ctx)
	name, manifest, err := r.Resolver.Resolve(ctx, ref)
	return name, manifest, answers.explain("the manifest", err)
}

func (r *watchedResolver) Fetcher(ctx context.Context, ref string) (remotes.Fetcher, error) {
	registry, err := r.Resolver.Fetcher(ctx, ref)
	if err != nil {
		return nil, err
	}
	watched := watchedFetcher{registry, r}
	return layerFetcher{others: watched, layers: r.pool.Fetcher(watched), meter: r.meter}, nil
}

// A layerFetcher keeps manifests and configurations from waiting for a connection behind layers.
type layerFetcher struct {
	layers, others remotes.Fetcher
	meter          backend.PullMeter
}

func (f layerFetcher) Fetch(ctx context.Context, blob imagespec.Descriptor) (io.ReadCloser, error) {
	if !images.IsLayerType(blob.MediaType) {
		return f.others.Fetch(ctx, blob)
	}
	body, err := f.layers.Fetch(ctx, blob)
	if err != nil {
		return nil, err
	}
	return seekingAs(body, meteredBody{body, f.meter, f.meter.Begin(backend.StageDownload)}), nil
}

type meteredBody struct {
	io.ReadCloser
	meter backend.PullMeter
	end   func()
}

func (b meteredBody) Read(buffer []byte) (int, error) {
	n, err := b.ReadCloser.Read(buffer)
	b.meter.Advance(backend.StageDownload, int64(n))
	return n, err
}

func (b meteredBody) Close() error {
	b.end()
	return b.ReadCloser.Close()
}

type watchedFetcher struct {
	remotes.Fetcher
	resolver *watchedResolver
}

func (f watchedFetcher) Fetch(ctx context.Context, blob imagespec.Descriptor) (io.ReadCloser, error) {
	ctx, answers := collectAnswers(ctx)
	body, err := f.Fetcher.Fetch(ctx, blob)
	if err != nil {
		return nil, err
	}
	return seekingAs(body, watchedBody{body, f.resolver, blob.Digest.String(), answers}), nil
}

// seekingAs lets a wrapper seek if the body in it can. That is how a download is resumed.
func seekingAs(body, wrapper io.ReadCloser) io.ReadCloser {
	if seeker, seeks := body.(io.Seeker); seeks {
		return struct {
			io.ReadCloser
			io.Seeker
		}{wrapper, seeker}
	}
	return wrapper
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
