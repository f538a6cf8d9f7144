package runtime

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/errclass"
)

func TestASlowSubscriberIsEndedWithNoGapAndHoldsNoOneUp(t *testing.T) {
	var e events
	slow, quick := e.subscribe(), e.subscribe()
	for i := range int64(eventBacklog + 10) {
		e.publish(func() *runtimeapi.ContainerEventResponse { return &runtimeapi.ContainerEventResponse{CreatedAt: i} })
		require.Equal(t, i, (<-quick.queue).GetCreatedAt())
	}

	var next int64
	err := slow.forward(t.Context(), func(event *runtimeapi.ContainerEventResponse) error {
		assert.Equal(t, next, event.GetCreatedAt())
		next++
		return nil
	})
	require.ErrorIs(t, err, errclass.Exhausted)
	assert.EqualValues(t, eventBacklog, next)

	e.end()
	for _, sub := range []*subscriber{quick, e.subscribe()} {
		assert.ErrorIs(t, sub.forward(t.Context(), nil), errclass.Unavailable)
	}
}
