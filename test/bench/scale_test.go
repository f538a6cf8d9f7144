package bench

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/test/testbed"
)

// BenchmarkScale grows a full node to 1,100 containers by adding exited ones. It has no peer.
func BenchmarkScale(b *testing.B) {
	d := ours(b)
	n := d.node
	workloads := d.fill()
	rows := []string{testbed.Backend() + ": containers\tboth lists, ms\tListContainerStats, ms\tresident, MiB\trecovery, ms"}
	var idleLists []float64
	perPod := 1
	for _, target := range []int{1, 5, 10} {
		for ; perPod < target; perPod++ {
			d.addExited(workloads)
		}
		var stats, recovery []float64
		idleLists = nil
		for i := range 200 {
			idleLists = append(idleLists, d.timedCount(fullNode*perPod, d.lists))
			if i%10 == 0 {
				stats = append(stats, d.timedCount(fullNode, d.stats))
			}
		}
		resident := residentMiB(b, n.Server.Pid())
		for range 3 {
			n.Server.Kill()
			recovery = append(recovery, d.timed(func() error {
				n.Server.Start()
				return nil
			}))
		}
		rows = append(rows, fmt.Sprintf("%d\t%.2f\t%.2f\t%.1f\t%.0f", fullNode*perPod, median(idleLists), median(stats), resident, median(recovery)))
	}
	printTable(rows)

	busy := d.listsDuringChurn()
	fmt.Printf("both lists while pods churn: median %.2f ms, p99 %.2f ms, which is %.1f times the idle median (%d samples)\n",
		median(busy), quantile(busy, 0.99), quantile(busy, 0.99)/median(idleLists), len(busy))
	d.empty(workloads)
}

func (d *driver) addExited(workloads []*workload) {
	require.NoError(d.b, inParallel(workloads, func(w *workload) error {
		config := w.pod.ContainerConfig(testbed.Command("true"))
		config.Image.Image = d.imageID
		_, err := d.startContainer(w, config)
		return err
	}))
	time.Sleep(2 * time.Second)
}

// listsDuringChurn samples while one pod after another is started and torn down.
func (d *driver) listsDuringChurn() (samples []float64) {
	var workloads []*workload
	for range 2 * churnPods {
		workloads = append(workloads, d.prepare(idleScript, ownPID))
	}
	done := make(chan error, 1)
	go func() {
		var err error
		for _, w := range workloads {
			if err = d.start(w); err == nil {
				err = d.tearDown(w, 0)
			}
			if err != nil {
				break
			}
		}
		done <- err
	}()
	for {
		select {
		case err := <-done:
			require.NoError(d.b, err)
			return samples
		case <-time.After(20 * time.Millisecond):
			samples = append(samples, d.timed(func() error {
				_, err := d.lists()
				return err
			}))
		}
	}
}
