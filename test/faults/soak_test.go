package faults

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/inventory"
	"github.com/criserver/criserver/test/testbed"
)

const (
	soakWorkers = 4
	soakRounds  = 4
	// soakBurst is more calls than the server keeps idle connections to dockerd.
	soakBurst = 32
)

// footprint is what an idle server holds.
type footprint struct {
	goroutines, threads, heapKiB, residentKiB int
	descriptors                               descriptors
}

// descriptors counts a process's open files by path, its sockets and pipes by kind, and its inotify watches.
type descriptors map[string]int

// beyond says what is held now and was not at first. Only the heap has a margin, so a single leaked
// goroutine or descriptor shows.
func (f footprint) beyond(first footprint) error {
	var grown []error
	check := func(what string, from, to, margin int) {
		if to > from+margin {
			grown = append(grown, fmt.Errorf("%s: from %d to %d", what, from, to))
		}
	}
	check("goroutines", first.goroutines, f.goroutines, 0)
	check("KiB of heap", first.heapKiB, f.heapKiB, 2048)
	for _, what := range slices.Sorted(maps.Keys(f.descriptors)) {
		check(what, first.descriptors[what], f.descriptors[what], 0)
	}
	return errors.Join(grown...)
}

func TestResourcesStayFlat(t *testing.T) {
	n := use(t)
	lifecycles := setting(t, "FAULTS_LIFECYCLES", 24)
	n.Server.Restart()
	churn := func(name string, count int) {
		// A subtest frees its pods' log directories and cgroups as it ends.
		require.True(t, t.Run(name, func(t *testing.T) {
			n := node{testbed.Use(t), t}
			var workers errgroup.Group
			workers.SetLimit(soakWorkers)
			for i := range count {
				workers.Go(func() error { return n.lifecycle(i) })
			}
			require.NoError(t, workers.Wait())
		}))
	}
	// The first pods fill the connection pools and caches.
	churn("warm-up", 2*soakWorkers)
	first := n.footprint()
	testbed.Eventually(t, "two readings to agree", func() error {
		previous := first
		first = n.footprint()
		return errors.Join(first.beyond(previous), previous.beyond(first))
	})
	t.Logf("after the warm-up: %+v", first)
	for round := 1; round <= soakRounds; round++ {
		churn(fmt.Sprint("round ", round), lifecycles/soakRounds)
		t.Logf("after %d pods: %+v", round*(lifecycles/soakRounds), n.footprint())
	}

	testbed.Eventually(t, "the server to hold no more than at first", func() error { return n.footprint().beyond(first) })
	assert.Less(t, n.footprint().residentKiB, first.residentKiB+32<<10)
}

func (n node) lifecycle(i int) error {
	ctx := n.ctx()
	options := [][]testbed.PodOption{nil, {sharedPID}, {testbed.HostNetwork}}
	pod, err := n.runPod(ctx, n.PodConfig(options[i%len(options)]...))
	if err != nil {
		return err
	}
	c, err := n.createContainer(ctx, pod, pod.ContainerConfig(testbed.Shell(linesFunction+"lines 1 100; exec sleep 86400")))
	if err != nil {
		return err
	}
	for _, call := range []func() error{
		func() error { return n.startContainer(ctx, c.ID) },
		func() error {
			return errorOf(n.Runtime.ExecSync(ctx, &runtimeapi.ExecSyncRequest{ContainerId: c.ID, Cmd: []string{"true"}}))
		},
		func() error {
			return errorOf(n.Runtime.ListPodSandboxStats(ctx, &runtimeapi.ListPodSandboxStatsRequest{}))
		},
		func() error { return n.stopContainer(ctx, c.ID, 0) },
		func() error { return n.stopPod(ctx, pod.ID) },
		func() error { return n.removePod(ctx, pod.ID) },
	} {
		if err := call(); err != nil {
			return err
		}
	}
	return nil
}

// fillConnectionPool leaves the server with as many idle connections to dockerd as it will keep. Their
// number otherwise depends on timing, and each looks just like a leaked one: a socket and two goroutines.
func (n node) fillConnectionPool() {
	if !testbed.IsDocker() {
		return
	}
	ctx := n.ctx()
	n.Daemon.Freeze()
	var calls errgroup.Group
	enough := n.descriptors()["socket"] + soakBurst
	for i := range 2 * soakBurst {
		// Only dockerd completes the start of an ID.
		image := &runtimeapi.ImageSpec{Image: fmt.Sprintf("sha256:%012d", i)}
		calls.Go(func() error { return errorOf(n.Images.ImageStatus(ctx, &runtimeapi.ImageStatusRequest{Image: image})) })
	}
	n.waitUntil("the calls to connect", func() bool { return n.descriptors()["socket"] >= enough })
	n.Daemon.Thaw()
	require.NoError(n.t, calls.Wait())
}

var inodeNumber = regexp.MustCompile(`:\[\d+\]$`)

func (n node) descriptors() descriptors {
	held := descriptors{}
	for _, link := range inventory.Glob(fmt.Sprintf("/proc/%d/fd/*", n.Server.Pid())) {
		target, err := os.Readlink(link)
		if err != nil {
			continue
		}
		held[inodeNumber.ReplaceAllString(target, "")]++
		if target == "anon_inode:inotify" {
			info, _ := os.ReadFile(strings.Replace(link, "/fd/", "/fdinfo/", 1))
			held["inotify watches"] += strings.Count(string(info), "inotify wd:")
		}
	}
	return held
}

// footprint scrapes until the garbage of the scrapes has caused collections, two of which empty Go's pools.
// Each figure is the least seen, which leaves out garbage, the scrapes themselves and periodic work.
func (n node) footprint() footprint {
	const collections, heap, goroutines = "go_gc_duration_seconds_count", "go_memstats_heap_alloc_bytes", "go_goroutines"
	n.fillConnectionPool()
	held, metrics := n.descriptors(), n.metrics()
	leastHeap, leastGoroutines := metrics[heap], metrics[goroutines]
	for enough := metrics[collections] + 3; metrics[collections] < enough; {
		metrics = n.metrics()
		leastHeap, leastGoroutines = min(leastHeap, metrics[heap]), min(leastGoroutines, metrics[goroutines])
		now := n.descriptors()
		for what := range held {
			held[what] = min(held[what], now[what])
		}
	}
	require.Positive(n.t, leastHeap)
	return footprint{
		goroutines: int(leastGoroutines), descriptors: held, threads: int(metrics["go_threads"]),
		heapKiB: int(leastHeap) >> 10, residentKiB: int(metrics["process_resident_memory_bytes"]) >> 10,
	}
}
