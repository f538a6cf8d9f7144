package contract

import (
	"context"
	"encoding/hex"
	"fmt"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	collectorapi "go.opentelemetry.io/proto/otlp/collector/trace/v1"
	traceapi "go.opentelemetry.io/proto/otlp/trace/v1"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

// spanCollector is an OTLP collector that keeps what it is sent.
type spanCollector struct {
	collectorapi.UnimplementedTraceServiceServer
	address string

	mu    sync.Mutex
	spans []*traceapi.Span
}

func startSpanCollector(t *testing.T) *spanCollector {
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	require.NoError(t, err)
	collector, server := &spanCollector{address: listener.Addr().String()}, grpc.NewServer()
	collectorapi.RegisterTraceServiceServer(server, collector)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	return collector
}

func (c *spanCollector) Export(_ context.Context, request *collectorapi.ExportTraceServiceRequest) (*collectorapi.ExportTraceServiceResponse, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, resource := range request.GetResourceSpans() {
		for _, scope := range resource.GetScopeSpans() {
			c.spans = append(c.spans, scope.GetSpans()...)
		}
	}
	return &collectorapi.ExportTraceServiceResponse{}, nil
}

// await returns all spans so far, once the named one is among them.
func (c *spanCollector) await(t *testing.T, name string) (spans []*traceapi.Span) {
	testbed.Eventually(t, "the span "+name, func() error {
		c.mu.Lock()
		defer c.mu.Unlock()
		spans = slices.Clone(c.spans)
		if !slices.ContainsFunc(spans, func(s *traceapi.Span) bool { return s.GetName() == name }) {
			return fmt.Errorf("it is not among %d", len(spans))
		}
		return nil
	})
	return spans
}

func TestSpansContinueTheCallersTrace(t *testing.T) {
	testbed.SameOnEveryStack(t)
	n := testbed.Use(t)
	collector := startSpanCollector(t)
	n.Server.Reconfigure("--tracing-endpoint=" + collector.address)
	const traceID, callerSpan, service = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331", "runtime.v1.RuntimeService/"
	sampled := metadata.AppendToOutgoingContext(t.Context(), "traceparent", "00-"+traceID+"-"+callerSpan+"-01")
	unsampled := metadata.AppendToOutgoingContext(t.Context(), "traceparent", "00-"+strings.Repeat("1", 32)+"-"+callerSpan+"-00")

	_, err := n.Runtime.Version(unsampled, &runtimeapi.VersionRequest{})
	require.NoError(t, err)
	podConfig := n.PodConfig()
	ran, err := n.Runtime.RunPodSandbox(sampled, &runtimeapi.RunPodSandboxRequest{Config: podConfig})
	require.NoError(t, err)
	config := n.AdoptPod(ran.GetPodSandboxId(), podConfig).ContainerConfig()
	config.Envs = append(config.Envs, &runtimeapi.KeyValue{Key: "TOKEN", Value: []byte("s3cr3t")})
	n.Pull(config.GetImage().GetImage())
	created, err := n.Runtime.CreateContainer(sampled, &runtimeapi.CreateContainerRequest{PodSandboxId: ran.GetPodSandboxId(), Config: config, SandboxConfig: podConfig})
	require.NoError(t, err)
	_, err = n.Runtime.StartContainer(sampled, &runtimeapi.StartContainerRequest{ContainerId: created.GetContainerId()})
	require.NoError(t, err)

	spans := collector.await(t, service+"StartContainer")
	names, children := map[string]string{callerSpan: "kubelet"}, map[string][]string{}
	for _, span := range spans {
		assert.Equal(t, traceID, hex.EncodeToString(span.GetTraceId()), "only sampled calls are traced: %s", span.GetName())
		assert.NotContains(t, span.String(), "s3cr3t")
		names[hex.EncodeToString(span.GetSpanId())] = span.GetName()
	}
	for _, span := range spans {
		parent := names[hex.EncodeToString(span.GetParentSpanId())]
		children[parent] = append(children[parent], span.GetName())
	}
	assert.ElementsMatch(t, []string{service + "RunPodSandbox", service + "CreateContainer", service + "StartContainer"}, children["kubelet"])
	assert.Subset(t, children[service+"RunPodSandbox"], []string{"preparing it", "waiting for CNI ADD", "being saved"})
	assert.Subset(t, children[service+"CreateContainer"], []string{"reading its image", "resolving its mounts", "waiting for " + testbed.Backend()})
	start := "containerd Tasks/Start"
	if testbed.IsDocker() {
		start = "/containers/" + created.GetContainerId() + "/start"
	}
	assert.Contains(t, strings.Join(children[service+"StartContainer"], "\n"), start)
}

func TestProfilesAreServedOnlyWhenAskedFor(t *testing.T) {
	testbed.SameOnEveryStack(t)
	n := testbed.Use(t)
	_, off := metricsServer(t, n)
	code, _ := off.get("/debug/pprof/goroutine")
	assert.Equal(t, http.StatusNotFound, code)

	_, on := metricsServer(t, n, "--pprof")
	code, body := on.get("/debug/pprof/goroutine?debug=1")
	assert.Equal(t, http.StatusOK, code)
	assert.Contains(t, body, "criserver/runtime.")
}
