package bench

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

const (
	ownPID    = runtimeapi.NamespaceMode_CONTAINER
	sharedPID = runtimeapi.NamespaceMode_POD

	lifecycles   = 6
	execs        = 40
	churnPods    = 30
	churnWorkers = 4
	burstPods    = 30
	// settle lets work that a call put off, such as garbage collection, finish outside the next call's time.
	settle = 100 * time.Millisecond

	fullNode    = 110
	pollSeconds = 60
	logLines    = 500_000
)

// BenchmarkLifecycle takes many short turns, so that the machine's drift reaches both servers alike.
func BenchmarkLifecycle(b *testing.B) {
	compare(b, 10, func(d *driver, f figures) {
		for range lifecycles {
			d.lifecycle(f, ownPID, podStart, podTeardown)
		}
		for range lifecycles / 2 {
			d.lifecycle(f, sharedPID, sharedStart, sharedTeardown)
		}
	})
}

// BenchmarkBurst starts many pods at once, as after a node's reboot, and then tears them down.
func BenchmarkBurst(b *testing.B) {
	compare(b, 3, func(d *driver, f figures) {
		var workloads []*workload
		for range burstPods {
			workloads = append(workloads, d.prepare(idleScript, ownPID))
		}
		atOnce := func(work func(*workload) error) float64 {
			return d.timed(func() error { return withWorkers(burstPods, workloads, work) }) / burstPods
		}
		f.add(burstStart, atOnce(d.start))
		d.awaitPauses(workloads...)
		time.Sleep(settle)
		f.add(burstTeardown, atOnce(func(w *workload) error { return d.tearDown(w, graceSeconds) }))
	})
}

func BenchmarkSustained(b *testing.B) {
	compare(b, 3, (*driver).churn)
}

// BenchmarkExecSync takes many short turns, because the servers differ by less than the machine drifts in a minute.
func BenchmarkExecSync(b *testing.B) {
	compare(b, 12, func(d *driver, f figures) {
		w := d.prepare(idleScript, ownPID)
		require.NoError(d.b, d.start(w))
		d.awaitPauses(w)
		time.Sleep(settle)
		for range execs {
			f.add(execSync, d.timed(func() error { return d.exec(w, "true") }))
		}
		require.NoError(d.b, d.tearDown(w, 0))
	})
}

func (d *driver) lifecycle(f figures, pid runtimeapi.NamespaceMode, start, teardown measure) {
	w := d.prepare(idleScript, pid)
	f.add(start, d.timed(func() error { return d.start(w) }))
	d.awaitPauses(w)
	time.Sleep(settle)
	f.add(teardown, d.timed(func() error { return d.tearDown(w, graceSeconds) }))
	time.Sleep(settle)
}

// churn leaves no time between calls, so work that is only put off still counts. Its pods end
// before they would get a late pause container.
func (d *driver) churn(f figures) {
	var workloads []*workload
	for range churnPods {
		workloads = append(workloads, d.prepare(idleScript, ownPID))
	}
	before := stackCPU(d.b)
	took := d.timed(func() error {
		return inParallel(workloads, func(w *workload) error {
			if err := d.start(w); err != nil {
				return err
			}
			return d.tearDown(w, 0)
		})
	})
	time.Sleep(time.Second)
	f.add(churnTime, took/churnPods)
	f.add(churnCPU, (stackCPU(d.b)-before).Seconds()*1000/churnPods)
}

func inParallel(workloads []*workload, work func(*workload) error) error {
	return withWorkers(churnWorkers, workloads, work)
}

func withWorkers(workers int, workloads []*workload, work func(*workload) error) error {
	var group errgroup.Group
	group.SetLimit(workers)
	for _, w := range workloads {
		group.Go(func() error { return work(w) })
	}
	return group.Wait()
}

// fill runs a full node of idle pods, each with 1,000 files in its writable layer.
func (d *driver) fill() []*workload {
	const writeFiles = `mkdir /files; i=0; while [ $i -lt 1000 ]; do echo x >/files/$i; i=$((i+1)); done; echo written; `
	var workloads []*workload
	for range fullNode {
		workloads = append(workloads, d.prepare(writeFiles+idleScript, ownPID))
	}
	require.NoError(d.b, inParallel(workloads, d.start))
	for _, w := range workloads {
		testbed.Eventually(d.b, "the files are written", func() error { return w.logged(1) })
	}
	d.awaitPauses(workloads...)
	return workloads
}

func (d *driver) empty(workloads []*workload) {
	require.NoError(d.b, inParallel(workloads, func(w *workload) error { return d.tearDown(w, 0) }))
}

// logged counts lines, which is the same in CRI's format and in Docker's.
func (w *workload) logged(want int) error {
	log, err := os.ReadFile(filepath.Join(w.pod.Config.GetLogDirectory(), w.container.GetLogPath()))
	if got := bytes.Count(log, []byte("\n")); err == nil && got != want {
		return fmt.Errorf("the log has %d lines of %d", got, want)
	}
	return err
}

func BenchmarkFullNode(b *testing.B) {
	compare(b, 1, func(d *driver, f figures) {
		emptyMiB := stackMiB(d.b)
		workloads := d.fill()
		d.poll(pollSeconds / 2) // Both servers take their first count of each layer.
		before, began := stackCPU(d.b), time.Now()
		d.poll(pollSeconds)
		f.add(idleCPU, 100*(stackCPU(d.b)-before).Seconds()/time.Since(began).Seconds())

		fullMiB := stackMiB(d.b)
		f.add(stackMemory, fullMiB)
		f.add(podMemory, (fullMiB-emptyMiB)/fullNode)
		if pid := d.node.Server.Pid(); pid != 0 {
			f.add(serverMemory, residentMiB(d.b, pid))
		}
		for i := range 100 {
			f.add(bothLists, d.timedCount(fullNode, d.lists))
			if i%5 == 0 {
				f.add(listStats, d.timedCount(fullNode, d.stats))
			}
		}
		d.empty(workloads)
	})
}

// poll lists every second and reads stats every ten, as kubelet does.
func (d *driver) poll(seconds int) {
	tick := time.NewTicker(time.Second)
	defer tick.Stop()
	for second := range seconds {
		<-tick.C
		d.timedCount(fullNode, d.lists)
		if second%10 == 0 {
			_, err := d.stats()
			require.NoError(d.b, err)
		}
	}
}

func BenchmarkLogging(b *testing.B) {
	script := fmt.Sprintf(`until [ -e /go ]; do sleep 0.1; done; yes "%079d" | head -n %d; `, 0, logLines)
	compare(b, 3, func(d *driver, f figures) {
		w := d.prepare(script+idleScript, ownPID)
		require.NoError(d.b, d.start(w))
		d.awaitPauses(w)
		// The container's own CPU, spent making the lines, is left out.
		stack := func() time.Duration { return stackCPU(d.b) - cgroupCPU(d.b, w.pod.Config.GetLinux().GetCgroupParent()) }
		before := stack()
		require.NoError(d.b, d.exec(w, "touch", "/go"))
		testbed.Eventually(d.b, "every line is logged", func() error {
			time.Sleep(time.Second)
			return w.logged(logLines)
		})
		f.add(lineCPU, float64((stack()-before).Microseconds())/logLines)
		require.NoError(d.b, d.tearDown(w, 0))
	})
}
