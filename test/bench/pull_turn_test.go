package bench

import (
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
)

// A turn is one side's pull of a set of images, on daemons that have never seen them.
type turn struct {
	*driver
	side     side
	registry *registry
	images   []image
	// pulled is what the pulls returned, for each image.
	pulled []string
	// oneByOne is set if the images are not to be pulled all at once.
	oneByOne bool
}

func (p *pullBench) newTurn(b *testing.B, s side, images []image, bytesPerSecond int64) *turn {
	t := &turn{driver: s.start(b, p.roots.fresh(b)), side: s, registry: p.registry, images: images, pulled: make([]string, len(images))}
	p.registry.reset(bytesPerSecond)
	p.roots.flush(b)
	return t
}

func (t *turn) pullAll() error {
	group, ctx := errgroup.WithContext(t.b.Context())
	if t.oneByOne {
		group.SetLimit(1)
	}
	for i, image := range t.images {
		group.Go(func() (err error) {
			t.pulled[i], err = t.side.pull(t.driver, ctx, image.ref)
			return err
		})
	}
	return group.Wait()
}

// cost is what a turn took. Memory is the growth of a process's resident size at its peak.
type cost struct {
	seconds, cpuSeconds float64
	// otherSeconds is the CPU time that went to others meanwhile. Much of it means that the machine was not quiet.
	otherSeconds float64
	// coldStart is the seconds from the pull's start until a container of the first image runs.
	coldStart float64
	// serverMiB is criserver's, and allMiB includes the daemons'.
	serverMiB, allMiB float64
}

// measure pulls, starts a pod, and then checks the pull.
func (t *turn) measure() cost {
	first := t.prepare(idleScript, ownPID)
	// On containerd the backend's daemon is containerd itself, which counts once.
	server, daemons := watchMemory(t.b, t.node.Server.Pid()), watchMemory(t.b, t.node.Containerd.Pid(), t.node.Daemon.Pid())
	var c cost
	before, othersBefore := stackCPU(t.b), otherCPU(t.b)
	c.coldStart = t.timed(func() error {
		c.seconds = t.timed(t.pullAll) / 1000
		c.cpuSeconds = (stackCPU(t.b) - before).Seconds()
		c.otherSeconds = (otherCPU(t.b) - othersBefore).Seconds()
		first.container.Image.Image = t.pulled[0]
		return t.start(first)
	}) / 1000
	c.serverMiB = server.peakGrowthMiB(t.b)
	c.allMiB = c.serverMiB + daemons.peakGrowthMiB(t.b)
	served := t.checkDownloads()
	t.checkFiles(t.images[0], first)
	for i := 1; i < len(t.images); i++ {
		t.checkFiles(t.images[i], t.run(i))
	}
	t.b.ReportMetric(0, "ns/op") // It would include the turn's preparation and checks.
	t.b.ReportMetric(c.seconds, "s/pull")
	t.b.ReportMetric(c.cpuSeconds, "cpu-s/pull")
	t.b.ReportMetric(c.otherSeconds, "others-cpu-s")
	t.b.ReportMetric(served, "MB-served")
	return c
}

// run starts a pod of a pulled image.
func (t *turn) run(image int) *workload {
	w := t.prepare(idleScript, ownPID)
	w.container.Image.Image = t.pulled[image]
	require.NoError(t.b, t.start(w))
	return w
}

// checkDownloads fails unless every layer came from the registry. It returns the megabytes served.
func (t *turn) checkDownloads() (served float64) {
	for _, l := range layersOf(t.images) {
		traffic := t.registry.trafficOf(l.blob.Digest)
		require.GreaterOrEqual(t.b, traffic.bytes.Load(), l.blob.Size, "bytes served of layer %s", l.blob.Digest)
		served += float64(traffic.bytes.Load()) / megabyte
		if t.side.name == tunedSide {
			// Only the transfer service has a range size, so a plugin that fell back to local pulls fails here.
			require.GreaterOrEqual(t.b, traffic.laterRanges.Load(), (l.blob.Size-1)/tunedRangeSize, "ranges asked for of layer %s", l.blob.Digest)
		}
	}
	if t.side.name == tunedSide {
		require.False(t.b, strings.Contains(t.node.Containerd.Log(), "unpacking will be sequential"), "the snapshotter cannot unpack side by side")
	}
	return served
}

// checkFiles reads all the image's files in the root of the workload's container, and then tears the workload down.
func (t *turn) checkFiles(image image, w *workload) {
	files := filesOf(image.layers)
	last := files[len(files)-1].path
	// Only this container has the file, and its processes all last until the teardown.
	processes, err := filepath.Glob("/proc/[0-9]*/root/" + last)
	require.NoError(t.b, err)
	require.NotEmpty(t.b, processes, "no container has %s", last)
	root := strings.TrimSuffix(processes[0], last)
	var group errgroup.Group
	for share := range slices.Chunk(files, 1+len(files)/runtime.NumCPU()) {
		group.Go(func() error {
			buffer := make([]byte, len(corpus()))
			for _, file := range share {
				if err := file.check(root, buffer); err != nil {
					return err
				}
			}
			return nil
		})
	}
	require.NoError(t.b, group.Wait())
	require.NoError(t.b, t.tearDown(w, 0))
}
