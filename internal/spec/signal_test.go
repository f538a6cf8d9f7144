package spec_test

import (
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/spec"
)

func TestEveryCRISignalHasANumberThatMapsBack(t *testing.T) {
	for value, name := range runtimeapi.Signal_name {
		number, err := spec.StopSignal(runtimeapi.Signal(value), "")
		require.NoError(t, err, name)
		again, err := spec.StopSignal(spec.SignalToCRI(number), "SIGHUP")
		require.NoError(t, err, name)
		assert.Equal(t, number, again, name)
	}
}

func TestRequestBeatsImageBeatsDefault(t *testing.T) {
	for _, c := range []struct {
		asked runtimeapi.Signal
		image string
		want  syscall.Signal
	}{
		{want: syscall.SIGTERM},
		{image: "quit", want: syscall.SIGQUIT},
		{image: "10", want: syscall.SIGUSR1},
		{image: "SIGRTMIN+3", want: 37},
		{asked: runtimeapi.Signal_SIGNAL_SIGRTMAXMINUS1, image: "nonsense", want: 63},
	} {
		got, err := spec.StopSignal(c.asked, c.image)
		require.NoError(t, err)
		assert.Equal(t, c.want, got)
	}
	for _, image := range []string{"nonsense", "0", "-9", "65"} {
		got, err := spec.StopSignal(0, image)
		require.NoError(t, err, image)
		assert.Equal(t, syscall.SIGTERM, got, image)
	}
	_, err := spec.StopSignal(999, "")
	assert.ErrorIs(t, err, errclass.Invalid)
}
