package image

import (
	"testing"
	"testing/synctest"
	"time"

	logtest "github.com/sirupsen/logrus/hooks/test"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/internal/backend"
)

func TestLongPullReportsItsStages(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		logged := logtest.NewGlobal()
		var observed []totals
		m := newMeter(func(stage string, bytes int64, took time.Duration) {
			assert.Equal(t, "download", stage)
			observed = append(observed, totals{bytes, took})
		})
		go m.logProgress(t.Context(), "app:1")
		m.Expect(300e6)
		endFirst, endSecond := m.Begin(backend.StageDownload), m.Begin(backend.StageDownload)
		m.Advance(backend.StageDownload, 200e6)
		time.Sleep(progressEvery + time.Second)
		require.NotNil(t, logged.LastEntry())
		assert.Equal(t, "200MB in 10s (20MB/s)", logged.LastEntry().Data["download"])
		assert.Equal(t, "300MB", logged.LastEntry().Data["size"])

		endFirst()
		endFirst()
		time.Sleep(4 * time.Second)
		m.Advance(backend.StageDownload, 100e6)
		endSecond()
		time.Sleep(time.Second)
		assert.Equal(t, "300MB in 15s (20MB/s)", m.report()["download"])
		assert.Equal(t, []totals{{200e6, 10 * time.Second}, {100e6, 5 * time.Second}}, observed)
	})
}
