package bench

import (
	"fmt"
	"slices"

	"github.com/criserver/criserver/test/testbed"
)

// pullReport collects a sample for each row and side from every turn. Rows keep the order of their first samples.
type pullReport struct {
	rows   []pullRow
	bySide map[string]map[pullRow][]float64
}

type pullRow struct {
	name string
	// target is the most that criserver's figure over the first peer's should be. With one, criserver should
	// also be ahead of the tuned plugin.
	target float64
	// limit is the most that criserver's own figure should be.
	limit float64
}

func (r *pullReport) add(s side, row pullRow, sample float64) {
	if !slices.Contains(r.rows, row) {
		r.rows = append(r.rows, row)
	}
	if r.bySide[s.name] == nil {
		r.bySide[s.name] = map[pullRow][]float64{}
	}
	r.bySide[s.name][row] = append(r.bySide[s.name][row], sample)
}

func (r *pullReport) median(side string, row pullRow) float64 { return median(r.bySide[side][row]) }

// print never fails a run: a ratio depends on the machine.
func (r *pullReport) print() {
	peers := sides()[1:]
	header := testbed.Backend() + ", " + testbed.Stack() + " stack\tsamples\t" + ourSide + "\tlimit"
	for _, peer := range peers {
		header += "\t" + peer.name + "\tratio\ttarget"
	}
	lines := []string{header}
	for _, row := range r.rows {
		ours, samples := r.median(ourSide, row), len(r.bySide[ourSide][row])
		line := fmt.Sprintf("%s\t%d\t\t", row.name, samples)
		if samples > 0 {
			line = fmt.Sprintf("%s\t%d\t%.2f\t%s", row.name, samples, ours, verdict(ours, row.limit))
		}
		for _, peer := range peers {
			theirs, target := r.median(peer.name, row), row.target
			if peer.name == tunedSide && target > 0 {
				target = 1
			}
			switch {
			case len(r.bySide[peer.name][row]) == 0:
				line += "\t\t\t"
			case samples == 0:
				line += fmt.Sprintf("\t%.2f\t\t", theirs)
			default:
				line += fmt.Sprintf("\t%.2f\t%.3f\t%s", theirs, ours/theirs, verdict(ours/theirs, target))
			}
		}
		lines = append(lines, line)
	}
	printTable(lines)
}
