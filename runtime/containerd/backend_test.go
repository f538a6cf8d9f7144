package containerd

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
)

func TestNewRefusesBadOptions(t *testing.T) {
	for want, options := range map[string]Options{
		"local socket":     {Endpoint: "tcp://localhost:1"},
		"namespace":        {Namespace: "not/valid"},
		"configured twice": {Handlers: []Handler{{Name: "a"}, {Name: "a"}}},
		"names a binary":   {Handlers: []Handler{{Name: "a", Type: "io.containerd.kata.v2", Binary: "crun"}}},
	} {
		_, err := New(options)
		assert.ErrorContains(t, err, want)
	}
}

func TestAbsentDaemonIsUnavailable(t *testing.T) {
	socket := filepath.Join(t.TempDir(), "absent.sock")
	b, err := New(Options{Endpoint: "unix://" + socket})
	require.NoError(t, err)
	defer b.Close()
	_, err = b.Connect(t.Context())
	require.ErrorIs(t, err, errclass.Unavailable)
	require.ErrorContains(t, err, socket)
	assert.ErrorIs(t, b.Remove(t.Context(), backend.Ref{Key: "a", Dir: t.TempDir()}), errclass.Unavailable)
}

func TestSandboxedHandlers(t *testing.T) {
	for handler, want := range map[backend.HandlerRuntime]bool{
		{Type: runcShim}: false,
		{Type: runcShim, Binary: "/usr/bin/nvidia-container-runtime"}: false,
		{Type: runcShim, Binary: "/usr/local/bin/runsc"}:              true,
		{Type: "io.containerd.kata.v2"}:                               true,
	} {
		assert.Equal(t, want, sandboxed(handler), handler)
	}
}

func TestRecordLabelsLeaveOutWhatTheDaemonWouldActOnOrRefuse(t *testing.T) {
	assert.Equal(t, map[string]string{"app": "web"}, recordLabels(map[string]string{
		"app": "web", "long": strings.Repeat("x", 4096), "": "x",
		"containerd.io/gc.root": "x", labelKind: "sandbox", labelSandboxed: "true",
	}))
}
