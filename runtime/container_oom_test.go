package runtime

import (
	"context"
	"net/http"
	"net/http/httptest"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/backend/fake"
	"github.com/criserver/criserver/metrics"
	"github.com/criserver/criserver/proto/statev1"
)

func TestAnOOMKillThatOnlyTheDaemonSawCountsAndIsMetered(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		id := r.run(r.runPod("pod"), "app", sleeper)
		r.daemon.OOMKill(id)
		synctest.Wait()
		r.assertExit(id, backend.KilledCode, "OOMKilled")

		s, scraped := r.service(), httptest.NewRecorder()
		s.options.Metrics.Handler(metrics.Sources{Pods: s.Pods, Stats: s.options.Stats}).ServeHTTP(scraped, httptest.NewRequest(http.MethodGet, "/metrics", nil))
		assert.Contains(t, scraped.Body.String(), "oom_kills_total 1\n")
	})
}

func TestTheCounterIsReadBeforeAnInspectRemovesTheCgroup(t *testing.T) {
	for _, restart := range []bool{false, true} {
		on(t, fake.Containerd, func(_ *testing.T, r *rig) {
			r.options.LatePause = false // The hook below takes each Inspect for this container's.
			r.restart()
			id := r.run(r.runPod("pod"), "app", sleeper)
			if restart {
				r.crash()
			}
			r.intercept(func(_ context.Context, call string, do func() error) error {
				if call == "Inspect" {
					r.node.removeCgroup(id)
				}
				return do()
			})
			r.daemon.DropEvents(true)
			r.node.killForMemory(id)
			r.daemon.Exit(id, 1)
			if restart {
				r.restart()
			}
			r.settle()
			r.assertExit(id, 1, "OOMKilled")
		})
	}
}

func TestTheParentsCounterBlamesOnlyAnUnexplainedKillSinceTheStart(t *testing.T) {
	for name, test := range map[string]struct {
		killSinceStart, countIsLost bool
		code                        int32
		reason                      string
	}{
		"a kill since the start":          {killSinceStart: true, code: 137, reason: "OOMKilled"},
		"a kill before the start":         {code: 137, reason: "Error"},
		"an exit that is no kill":         {killSinceStart: true, code: 1, reason: "Error"},
		"a record from before that count": {countIsLost: true, code: 137, reason: "Error"},
	} {
		t.Run(name, func(t *testing.T) {
			onBoth(t, func(_ *testing.T, r *rig) {
				r.node.killForMemory("an earlier container")
				id := r.run(r.runPod("pod"), "app", sleeper)
				if table := r.service().containers; test.countIsLost {
					table.Record(table.ByID(id), func(record *statev1.Container) { record.OomKillsBefore = nil })
				}
				r.crash()
				if test.killSinceStart {
					r.node.killForMemory(id)
				}
				r.node.removeCgroup(id)
				r.daemon.Exit(id, test.code)
				r.restart()
				r.assertExit(id, test.code, test.reason)
			})
		})
	}
}
