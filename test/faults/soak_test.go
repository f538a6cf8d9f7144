package faults

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

const (
	soakWorkers = 4
	soakRounds  = 4
)

// footprint is what an idle server holds.
type footprint struct {
	goroutines, descriptors, threads, heapKiB, residentKiB int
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
	t.Logf("after the warm-up: %+v", first)
	for round := 1; round <= soakRounds; round++ {
		churn(fmt.Sprint("round ", round), lifecycles/soakRounds)
		t.Logf("after %d pods: %+v", round*(lifecycles/soakRounds), n.footprint())
	}

	// The margins do not grow with the run. They allow for idle connections to the daemon, which come and go.
	testbed.Eventually(t, "the server to hold no more than at first", func() error {
		last := n.footprint()
		if last.goroutines > first.goroutines+16 || last.descriptors > first.descriptors+8 || last.heapKiB > first.heapKiB+2048 {
			return fmt.Errorf("it went from %+v to %+v", first, last)
		}
		return nil
	})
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

// footprint scrapes until the garbage of the scrapes has caused collections, two of which empty Go's pools.
// The heap is the least seen, which is just after one.
func (n node) footprint() footprint {
	const collections, heap = "go_gc_duration_seconds_count", "go_memstats_heap_alloc_bytes"
	metrics := n.metrics()
	least := metrics[heap]
	for enough := metrics[collections] + 3; metrics[collections] < enough; {
		metrics = n.metrics()
		least = min(least, metrics[heap])
	}
	require.Positive(n.t, least)
	return footprint{
		goroutines: int(metrics["go_goroutines"]), descriptors: int(metrics["process_open_fds"]), threads: int(metrics["go_threads"]),
		heapKiB: int(least) >> 10, residentKiB: int(metrics["process_resident_memory_bytes"]) >> 10,
	}
}
