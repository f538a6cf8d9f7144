package bench

import (
	"fmt"
	"math"
	"os"
	"slices"
	"text/tabwriter"

	"github.com/criserver/criserver/test/testbed"
)

// A measure is one row of the report. Lower is better, and a target is the most that ours over the peer's should be.
type measure struct {
	name               string
	containerd, docker float64
}

var (
	podStart       = measure{"pod start, ms", 0.55, 0.85}
	podTeardown    = measure{"pod teardown, ms", 0.60, 0.85}
	sharedStart    = measure{name: "pod start, shared PID, ms"}
	sharedTeardown = measure{name: "pod teardown, shared PID, ms"}
	burstStart     = measure{name: "30 pods at once: start, ms a pod"}
	burstTeardown  = measure{name: "30 pods at once: teardown, ms a pod"}
	execSync       = measure{"ExecSync, ms", 1, 1}
	churnTime      = measure{name: "sustained create-to-remove, ms a pod"}
	churnCPU       = measure{name: "sustained create-to-remove, CPU ms a pod"}
	bothLists      = measure{"110 pods: both lists, ms", 1, 0.02}
	listStats      = measure{"110 pods: ListContainerStats, ms", 0.07, 0.07}
	idleCPU        = measure{"110 pods: polled, % of a core", 0.10, 0.10}
	podMemory      = measure{"110 pods: MiB added by each", 1, 0.75}
	stackMemory    = measure{name: "110 pods: whole stack, MiB"}
	serverMemory   = measure{name: "110 pods: criserver resident, MiB"}
	lineCPU        = measure{name: "CPU a logged line, µs", containerd: 1}

	reportOrder = []measure{
		podStart, podTeardown, sharedStart, sharedTeardown, burstStart, burstTeardown, execSync, churnTime, churnCPU,
		bothLists, listStats, idleCPU, podMemory, stackMemory, serverMemory, lineCPU,
	}
)

func (m measure) target() float64 {
	if testbed.IsDocker() {
		return m.docker
	}
	return m.containerd
}

// verdict is empty where there is no target.
func verdict(figure, target float64) string {
	switch {
	case target == 0:
		return ""
	case figure <= target:
		return fmt.Sprintf("%.2f met", target)
	default:
		return fmt.Sprintf("%.2f MISSED", target)
	}
}

type figures map[measure][]float64

func (f figures) add(m measure, sample float64) { f[m] = append(f[m], sample) }

// quantile uses the nearest rank.
func quantile(samples []float64, q float64) float64 {
	if len(samples) == 0 {
		return math.NaN()
	}
	return slices.Sorted(slices.Values(samples))[int(math.Ceil(q*float64(len(samples))))-1]
}

func median(samples []float64) float64 { return quantile(samples, 0.5) }

func printTable(rows []string) {
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		_, _ = fmt.Fprintln(table, row)
	}
	_ = table.Flush()
}

// printComparison never fails a run: a ratio depends on the machine.
func printComparison(name string, ours, peer figures) {
	rows := []string{testbed.Backend() + ", " + testbed.Stack() + " stack\tsamples\t" + name + "\tp99\tpeer\tp99\tratio\ttarget"}
	for _, m := range reportOrder {
		if len(ours[m]) == 0 {
			continue
		}
		ratio := median(ours[m]) / median(peer[m])
		rows = append(rows, fmt.Sprintf("%s\t%d\t%.2f\t%.2f\t%.2f\t%.2f\t%.3f\t%s", m.name, len(ours[m]),
			median(ours[m]), quantile(ours[m], 0.99), median(peer[m]), quantile(peer[m], 0.99), ratio, verdict(ratio, m.target())))
	}
	printTable(rows)
}
