package image

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/docker/go-units"
	"github.com/sirupsen/logrus"

	"github.com/criserver/criserver/internal/backend"
)

// progressEvery is how often a pull adds to the metrics, and logs how far it is.
const progressEvery = 10 * time.Second

// A meter adds up one pull's stages. It is a backend.PullMeter.
type meter struct {
	observe func(stage string, bytes int64, took time.Duration)

	mu       sync.Mutex
	expected int64
	stages   map[backend.PullStage]*stage
}

// A stage's time is that in which any of its work was under way.
type stage struct {
	totals
	observed totals
	running  int
	since    time.Time
}

type totals struct {
	bytes int64
	took  time.Duration
}

func newMeter(observe func(stage string, bytes int64, took time.Duration)) *meter {
	return &meter{observe: observe, stages: map[backend.PullStage]*stage{}}
}

// stage returns a stage with its time brought up to date. The caller holds mu.
func (m *meter) stage(name backend.PullStage) *stage {
	s := m.stages[name]
	if s == nil {
		s = &stage{}
		m.stages[name] = s
	}
	now := time.Now()
	if s.running > 0 {
		s.took += now.Sub(s.since)
	}
	s.since = now
	return s
}

func (m *meter) Expect(bytes int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.expected += bytes
}

func (m *meter) Begin(name backend.PullStage) (end func()) {
	m.addRunning(name, 1)
	return sync.OnceFunc(func() { m.addRunning(name, -1) })
}

func (m *meter) addRunning(name backend.PullStage, count int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.stage(name).running += count
}

func (m *meter) Advance(name backend.PullStage, bytes int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.stage(name).bytes += bytes
}

// report hands what is new to the metrics, and returns the totals for the log.
func (m *meter) report() logrus.Fields {
	m.mu.Lock()
	defer m.mu.Unlock()
	fields := logrus.Fields{}
	for name := range m.stages {
		s := m.stage(name)
		m.observe(string(name), s.bytes-s.observed.bytes, s.took-s.observed.took)
		s.observed = s.totals
		fields[string(name)] = s.String()
	}
	if m.expected > 0 {
		fields["size"] = units.HumanSize(float64(m.expected))
	}
	return fields
}

func (t totals) String() string {
	took := t.took.Round(time.Millisecond)
	if t.bytes == 0 || took == 0 {
		return took.String()
	}
	return fmt.Sprintf("%s in %s (%s/s)", units.HumanSize(float64(t.bytes)), took, units.HumanSize(float64(t.bytes)/t.took.Seconds()))
}

// logProgress runs until ctx ends.
func (m *meter) logProgress(ctx context.Context, reference string) {
	ticker := time.NewTicker(progressEvery)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
			logrus.WithFields(m.report()).WithField("image", reference).Info("pulling an image")
		}
	}
}
