// Package metrics exposes the server's own figures, and those of its containers, to Prometheus.
package metrics

import (
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

const prefix = "criserver_"

// latencyBuckets span an answer from memory to a call that kubelet has given up on.
var latencyBuckets = []float64{0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 10, 30, 120}

// Metrics counts what the server does. It is safe for concurrent use.
type Metrics struct {
	registry *prometheus.Registry

	calls       *prometheus.CounterVec
	callTime    *prometheus.HistogramVec
	daemonTime  *prometheus.HistogramVec
	cniTime     *prometheus.HistogramVec
	pullTime    *prometheus.HistogramVec
	pullBytes   *prometheus.CounterVec
	pullStages  *prometheus.CounterVec
	connected   prometheus.Gauge
	configured  prometheus.Gauge
	reconnects  prometheus.Counter
	oomKills    prometheus.Counter
	logsWritten prometheus.Counter
	logsLost    prometheus.Counter

	mu                        sync.Mutex
	isConnected, wasConnected bool
}

// New returns metrics that are all zero.
func New() *Metrics {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	factory := promauto.With(registry)
	counter := func(name, help string) prometheus.Counter {
		return factory.NewCounter(prometheus.CounterOpts{Name: prefix + name, Help: help})
	}
	histogram := func(name, help string, buckets []float64, labels ...string) *prometheus.HistogramVec {
		return factory.NewHistogramVec(prometheus.HistogramOpts{Name: prefix + name, Help: help, Buckets: buckets}, labels)
	}
	return &Metrics{
		registry: registry,
		calls: factory.NewCounterVec(prometheus.CounterOpts{
			Name: prefix + "requests_total", Help: "CRI calls that have ended, by gRPC code.",
		}, []string{"method", "code"}),
		callTime:   histogram("request_duration_seconds", "Time taken by CRI calls, streams excepted.", latencyBuckets, "method"),
		daemonTime: histogram("daemon_request_duration_seconds", "Time taken by requests to the daemon.", latencyBuckets, "operation", "result"),
		cniTime:    histogram("cni_duration_seconds", "Time taken by CNI plugins.", latencyBuckets, "operation", "result"),
		pullTime:   histogram("image_pull_duration_seconds", "Time taken by image pulls.", []float64{0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900}, "result"),
		pullBytes: factory.NewCounterVec(prometheus.CounterOpts{
			Name: prefix + "image_pull_stage_bytes_total", Help: "Bytes of layers that pulls have downloaded or unpacked.",
		}, []string{"stage"}),
		pullStages: factory.NewCounterVec(prometheus.CounterOpts{
			Name: prefix + "image_pull_stage_seconds_total", Help: "Time that pulls have spent in each stage. Stages overlap.",
		}, []string{"stage"}),
		connected: factory.NewGauge(prometheus.GaugeOpts{
			Name: prefix + "daemon_connected", Help: "1 while the daemon is connected, else 0.",
		}),
		configured: factory.NewGauge(prometheus.GaugeOpts{
			Name: prefix + "config_last_reload_successful", Help: "0 if the configuration was refused when it was last read, else 1.",
		}),
		reconnects:  counter("daemon_reconnects_total", "Connections to the daemon after the first."),
		oomKills:    counter("oom_kills_total", "Containers that ended for lack of memory."),
		logsWritten: counter("log_written_bytes_total", "Bytes written to container logs."),
		logsLost:    counter("log_lost_bytes_total", "Spooled bytes known to have been overwritten, dropped or damaged before they were read."),
	}
}

// ObserveDaemon records one request to the daemon. Operations must come from a small fixed set.
func (m *Metrics) ObserveDaemon(operation string, took time.Duration, err error) {
	m.daemonTime.WithLabelValues(operation, result(err)).Observe(took.Seconds())
}

// ObserveCNI records one run of the CNI plugins. Operations must come from a small fixed set.
func (m *Metrics) ObserveCNI(operation string, took time.Duration, err error) {
	m.cniTime.WithLabelValues(operation, result(err)).Observe(took.Seconds())
}

// ObservePull records one image pull.
func (m *Metrics) ObservePull(took time.Duration, err error) {
	m.pullTime.WithLabelValues(result(err)).Observe(took.Seconds())
}

// ObservePullStage adds to one stage of image pulls. Stages must come from a small fixed set.
func (m *Metrics) ObservePullStage(stage string, bytes int64, took time.Duration) {
	m.pullStages.WithLabelValues(stage).Add(took.Seconds())
	if bytes > 0 {
		m.pullBytes.WithLabelValues(stage).Add(float64(bytes))
	}
}

func result(err error) string {
	if err != nil {
		return "error"
	}
	return "success"
}

// DaemonConnected records the state of the connection. Repeating a state changes nothing.
func (m *Metrics) DaemonConnected(connected bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if connected && !m.isConnected && m.wasConnected {
		m.reconnects.Inc()
	}
	m.isConnected, m.wasConnected = connected, m.wasConnected || connected
	setBool(m.connected, connected)
}

// ConfigLoaded records whether the configuration was accepted when it was last read.
func (m *Metrics) ConfigLoaded(accepted bool) { setBool(m.configured, accepted) }

func setBool(gauge prometheus.Gauge, value bool) {
	if value {
		gauge.Set(1)
	} else {
		gauge.Set(0)
	}
}

// OOMKilled records a container that ended for lack of memory.
func (m *Metrics) OOMKilled() { m.oomKills.Inc() }

// LogWritten records bytes written to a container's log.
func (m *Metrics) LogWritten(bytes int) { m.logsWritten.Add(float64(bytes)) }

// LogLost records spooled bytes that will never reach a log.
func (m *Metrics) LogLost(bytes int) { m.logsLost.Add(float64(bytes)) }
