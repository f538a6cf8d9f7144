package stats

import (
	"sync"
	"time"
)

// rateWindow is the least time that a rate covers once a container is that old. It covers about twice that at most.
const rateWindow = 4 * time.Second

// cpuMeter turns a CPU counter into a rate that does not depend on how often it is asked for.
type cpuMeter struct {
	mu           sync.Mutex
	older, newer cpuSample
}

type cpuSample struct {
	at    time.Time
	usage uint64
}

// observe records a reading. It returns the recent rate in nano-cores, if there is an earlier one.
func (m *cpuMeter) observe(at time.Time, usage uint64) (nanoCores uint64, known bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	sample := cpuSample{at, usage}
	switch {
	case m.older.at.IsZero() || usage < m.older.usage:
		m.older, m.newer = sample, sample
	case at.Sub(m.newer.at) >= rateWindow:
		m.older, m.newer = m.newer, sample
	}
	elapsed := at.Sub(m.older.at)
	if elapsed <= 0 || usage < m.older.usage {
		return 0, false
	}
	return uint64(float64(usage-m.older.usage) / elapsed.Seconds()), true
}
