package bench

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/criserver/criserver/test/testbed"
)

// latencies are the milliseconds that each call took.
type latencies struct {
	lists, execs, starts []float64
}

// responsiveness makes the same calls on an idle node and during a pull.
func (p *pullBench) responsiveness(b *testing.B) {
	testbed.OnlyOn(b, testbed.Containerd, dockerPulls)
	images := p.registry.images(b, sixLayers)
	inTurns(b, sides(), func(b *testing.B, s side) {
		t := p.newTurn(b, s, images, 0)
		probed := t.prepare(idleScript, ownPID)
		require.NoError(b, t.start(probed))
		t.awaitPauses(probed)
		idle := t.latenciesDuring(probed, func() error {
			time.Sleep(2 * time.Second)
			return nil
		})
		p.roots.flush(b)
		busy := t.latenciesDuring(probed, t.pullAll)
		require.NoError(b, t.tearDown(probed, 0))
		t.checkDownloads()
		t.checkFiles(images[0], t.run(0))

		b.ReportMetric(0, "ns/op")
		b.ReportMetric(median(busy.lists), "ms/lists")
		p.report.addLatency(s, "both lists", idle.lists, busy.lists)
		p.report.addLatency(s, "ExecSync", idle.execs, busy.execs)
		p.report.addLatency(s, "pod start", idle.starts, busy.starts)
	})
}

func (r *pullReport) addLatency(s side, call string, idle, busy []float64) {
	r.add(s, pullRow{name: call + ": idle, ms"}, median(idle))
	r.add(s, pullRow{name: call + ": during a pull, ms"}, median(busy))
	r.add(s, pullRow{name: call + ": during a pull, over idle"}, median(busy)/median(idle))
	r.add(s, pullRow{name: call + ": slowest during a pull, ms"}, quantile(busy, 1))
}

// latenciesDuring lists, probes and starts pods side by side, until work returns.
func (d *driver) latenciesDuring(probed *workload, work func() error) (l latencies) {
	ctx, done := context.WithCancel(d.b.Context())
	defer done()
	var group errgroup.Group
	group.Go(func() error {
		defer done()
		return work()
	})
	group.Go(func() (err error) {
		l.lists, err = sample(ctx, 20*time.Millisecond, func() error {
			_, err := d.lists()
			return err
		})
		return err
	})
	group.Go(func() (err error) {
		l.execs, err = sample(ctx, 200*time.Millisecond, func() error { return d.exec(probed, "true") })
		return err
	})
	for ; ctx.Err() == nil; time.Sleep(250 * time.Millisecond) {
		w := d.prepare(idleScript, ownPID)
		l.starts = append(l.starts, d.timed(func() error { return d.start(w) }))
		require.NoError(d.b, d.tearDown(w, 0))
	}
	require.NoError(d.b, group.Wait())
	return l
}

// sample times a call again and again, with a pause after each, until ctx ends.
func sample(ctx context.Context, pause time.Duration, call func() error) (milliseconds []float64, err error) {
	for ; ctx.Err() == nil; time.Sleep(pause) {
		began := time.Now()
		if err := call(); err != nil {
			return nil, err
		}
		milliseconds = append(milliseconds, time.Since(began).Seconds()*1000)
	}
	return milliseconds, nil
}
