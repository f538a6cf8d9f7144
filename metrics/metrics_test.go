package metrics

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus/testutil/promlint"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/host/stats"
)

func get(t *testing.T, handler http.Handler, path string) (int, string) {
	reply := httptest.NewRecorder()
	handler.ServeHTTP(reply, httptest.NewRequestWithContext(t.Context(), http.MethodGet, path, nil))
	return reply.Code, reply.Body.String()
}

func TestEverySeriesIsCountedAndPassesPromlint(t *testing.T) {
	m := New()
	refusal := status.Error(codes.NotFound, "no such pod")
	_, err := m.UnaryInterceptor()(t.Context(), nil, &grpc.UnaryServerInfo{FullMethod: "/runtime.v1.RuntimeService/PodSandboxStatus"},
		func(context.Context, any) (any, error) { return nil, refusal })
	require.ErrorIs(t, err, refusal)
	require.NoError(t, m.StreamInterceptor()(nil, nil, &grpc.StreamServerInfo{FullMethod: "/runtime.v1.RuntimeService/StreamContainers"},
		func(any, grpc.ServerStream) error { return nil }))
	m.ObserveDaemon("start", time.Second, nil)
	m.ObserveCNI("add", 2*time.Second, refusal)
	m.ObservePull(3*time.Second, nil)
	for _, connected := range []bool{false, true, true, false, false, true} {
		m.DaemonConnected(connected)
	}
	m.OOMKilled()
	m.LogWritten(10)
	m.LogLost(5)

	exited := stats.Container{Status: &runtimeapi.ContainerStatus{State: runtimeapi.ContainerState_CONTAINER_EXITED}}
	code, body := get(t, m.Handler(Sources{
		Pods:  func() []stats.Pod { return []stats.Pod{{Containers: []stats.Container{exited, exited}}} },
		Stats: stats.New(stats.Options{}),
	}), "/metrics")
	require.Equal(t, http.StatusOK, code)
	assert.Subset(t, strings.Split(body, "\n"), []string{
		`criserver_requests_total{code="NotFound",method="PodSandboxStatus"} 1`,
		`criserver_requests_total{code="OK",method="StreamContainers"} 1`,
		`criserver_request_duration_seconds_count{method="PodSandboxStatus"} 1`,
		`criserver_daemon_request_duration_seconds_sum{operation="start",result="success"} 1`,
		`criserver_cni_duration_seconds_sum{operation="add",result="error"} 2`,
		`criserver_image_pull_duration_seconds_sum{result="success"} 3`,
		`criserver_daemon_connected 1`,
		`criserver_daemon_reconnects_total 1`,
		`criserver_oom_kills_total 1`,
		`criserver_log_written_bytes_total 10`,
		`criserver_log_lost_bytes_total 5`,
		`criserver_pods{state="ready"} 1`,
		`criserver_pods{state="notready"} 0`,
		`criserver_containers{state="exited"} 2`,
		`criserver_disk_usage_staleness_seconds 0`,
	})
	problems, err := promlint.New(strings.NewReader(body)).Lint()
	require.NoError(t, err)
	assert.Empty(t, problems)
}

func TestProbes(t *testing.T) {
	away := errors.New("the daemon is away")
	handler := New().Handler(Sources{
		Ready:  func() error { return away },
		Config: func() ([]byte, error) { return []byte(`{"backend":"docker"}`), nil },
	})
	code, _ := get(t, handler, "/healthz")
	assert.Equal(t, http.StatusOK, code)
	code, body := get(t, handler, "/readyz")
	assert.Equal(t, http.StatusServiceUnavailable, code)
	assert.Contains(t, body, away.Error())
	away = nil
	code, _ = get(t, handler, "/readyz")
	assert.Equal(t, http.StatusOK, code)
	_, body = get(t, handler, "/configz")
	assert.JSONEq(t, `{"backend":"docker"}`, body)
}
