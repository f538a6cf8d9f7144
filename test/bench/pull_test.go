package bench

import (
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/test/testbed"
)

const (
	pullRounds = 3
	// connectionCap is in bytes a second, and is like an object store's.
	connectionCap = 20 * megabyte
	pullMemoryMiB = 128

	dockerPulls = "Docker does its own pulls, and two cases show that criserver adds nothing to them"
)

type pullCase struct {
	name, title    string
	images         imageSet
	bytesPerSecond int64
	// target holds on containerd.
	target              float64
	onDocker, coldStart bool
}

var pullCases = []pullCase{
	{name: "SixLayers", title: "six layers", images: sixLayers, target: 0.50, onDocker: true, coldStart: true},
	{name: "OneLayer", title: "one layer", images: oneLayer, target: 0.60},
	{name: "SixCapped", title: "six layers, capped", images: sixLayers, bytesPerSecond: connectionCap, target: 0.50},
	{name: "OneCapped", title: "one layer, capped", images: oneLayer, bytesPerSecond: connectionCap, target: 0.40},
	{name: "SixZstd", title: "six layers, zstd", images: sixZstd},
	{name: "HugeFiles", title: "four huge files", images: hugeFiles},
	{name: "TenAtOnce", title: "ten pulls at once", images: tenImages, onDocker: true},
}

type pullBench struct {
	registry *registry
	roots    dataRoots
	report   pullReport
}

// BenchmarkPull names each pull CASE/ROUND/SIDE, so -bench Pull/OneLayer/1/criserver makes just one.
func BenchmarkPull(b *testing.B) {
	requirePeer(b)
	p := &pullBench{registry: startRegistry(b), roots: newDataRoots(b), report: pullReport{bySide: map[string]map[pullRow][]float64{}}}
	for _, c := range pullCases {
		b.Run(c.name, func(b *testing.B) { p.compare(b, c) })
	}
	b.Run("Scaling", p.scaling)
	b.Run("Responsiveness", p.responsiveness)
	p.report.print()
}

// inTurns gives each side a turn in every round, so that a drift of the machine reaches all alike.
func inTurns(b *testing.B, sides []side, take func(*testing.B, side)) {
	for round := range pullRounds {
		require.True(b, b.Run(strconv.Itoa(1+round), func(b *testing.B) {
			for _, s := range sides {
				require.True(b, b.Run(s.name, func(b *testing.B) { take(b, s) }))
			}
		}))
	}
}

func (p *pullBench) compare(b *testing.B, c pullCase) {
	if !c.onDocker {
		testbed.OnlyOn(b, testbed.Containerd, dockerPulls)
	}
	seconds := pullRow{name: c.title + ": pull, s"}
	if !testbed.IsDocker() {
		seconds.target = c.target
	}
	images := p.registry.images(b, c.images)
	inTurns(b, sides(), func(b *testing.B, s side) {
		cost := p.newTurn(b, s, images, c.bytesPerSecond).measure()
		p.report.add(s, seconds, cost.seconds)
		if c.coldStart {
			p.report.add(s, pullRow{name: c.title + ": cold start, s"}, cost.coldStart)
		}
		p.report.add(s, pullRow{name: c.title + ": CPU, s"}, cost.cpuSeconds)
		p.report.add(s, pullRow{name: c.title + ": extra MiB with the daemons'"}, cost.allMiB)
		if s.name == ourSide {
			p.report.add(s, pullRow{name: c.title + ": extra MiB", limit: pullMemoryMiB}, cost.serverMiB)
		}
	})
}

// scaling has no peer. It compares criserver's pull of an image with that of one ten times the size.
//
// One small pull reuses the pages that the turn before it has freed, and a large one needs gigabytes of new page cache.
// A virtual machine pays to touch those. So the large one is also compared with ten small ones, which need as much.
func (p *pullBench) scaling(b *testing.B) {
	testbed.OnlyOn(b, testbed.Containerd, dockerPulls)
	small, large := p.registry.images(b, sixLayers), p.registry.images(b, largeSet)
	tenSmall := p.registry.images(b, tenOfSix)
	inTurns(b, sides()[:1], func(b *testing.B, s side) {
		once, tenfold := p.measureSize(b, s, "500MB", small), p.measureSize(b, s, "5GB", large)
		tenTimes := p.measureSize(b, s, "10x500MB", tenSmall)
		tenTimes.seconds /= 10
		for _, base := range []struct {
			name string
			cost
		}{{"500MB", once}, {"one of 10x500MB", tenTimes}} {
			if base.seconds > 0 && tenfold.seconds > 0 { // -bench may have left one out
				p.report.add(s, pullRow{name: "5GB over " + base.name + ": time", limit: 10}, tenfold.seconds/base.seconds)
				p.report.add(s, pullRow{name: "5GB over " + base.name + ": extra memory", limit: 1}, tenfold.serverMiB/base.serverMiB)
			}
		}
	})
}

func (p *pullBench) measureSize(b *testing.B, s side, size string, images []image) (c cost) {
	require.True(b, b.Run(size, func(b *testing.B) {
		t := p.newTurn(b, s, images, 0)
		t.oneByOne = true
		c = t.measure()
		p.report.add(s, pullRow{name: size + ": pull, s"}, c.seconds)
		p.report.add(s, pullRow{name: size + ": extra MiB", limit: pullMemoryMiB}, c.serverMiB)
	}))
	return c
}
