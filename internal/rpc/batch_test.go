package rpc

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

func TestEveryItemArrivesInOrderInBatchesThatFit(t *testing.T) {
	var items, got []*runtimeapi.PodSandbox
	for i := range 2000 {
		items = append(items, &runtimeapi.PodSandbox{CreatedAt: int64(i), Id: strings.Repeat("x", 10<<10)})
	}
	require.NoError(t, SendBatches(items, func(batch []*runtimeapi.PodSandbox) error {
		assert.NotEmpty(t, batch)
		assert.LessOrEqual(t, proto.Size(&runtimeapi.StreamPodSandboxesResponse{PodSandboxes: batch}), maxBatchBytes)
		got = append(got, batch...)
		return nil
	}))
	assert.Equal(t, items, got)

	require.NoError(t, SendBatches(nil, func([]*runtimeapi.PodSandbox) error { return assert.AnError }), "an empty list sends nothing")
	require.ErrorIs(t, SendBatches(items, func([]*runtimeapi.PodSandbox) error { return assert.AnError }), assert.AnError)
}
