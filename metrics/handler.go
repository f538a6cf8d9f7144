package metrics

import (
	"io"
	"net/http"
	"net/http/pprof"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/sirupsen/logrus"

	"github.com/criserver/criserver/internal/host/stats"
)

// maxScrapes bounds the work that callers of an endpoint with no login can cause.
const maxScrapes = 4

// Sources are what the handler reports on.
type Sources struct {
	// Pods returns every pod with all its containers.
	Pods  func() []stats.Pod
	Stats *stats.Collector
	// Ready says why the server cannot run pods, if it cannot.
	Ready func() error
	// Config returns the settings in effect, as JSON.
	Config func() ([]byte, error)
	// Pprof serves Go's profiles too.
	Pprof bool
}

// Handler serves /metrics, /metrics/cadvisor, /healthz, /readyz, /configz and, if asked to, /debug/pprof/.
func (m *Metrics) Handler(sources Sources) http.Handler {
	node, cadvisor := prometheus.NewRegistry(), prometheus.NewRegistry()
	node.MustRegister(nodeCollector{sources})
	cadvisor.MustRegister(newCadvisorCollector(sources))

	mux := http.NewServeMux()
	mux.Handle("GET /metrics", scrape(prometheus.Gatherers{m.registry, node}))
	mux.Handle("GET /metrics/cadvisor", scrape(cadvisor))
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { probe(w, nil) })
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) { probe(w, sources.Ready()) })
	mux.HandleFunc("GET /configz", func(w http.ResponseWriter, _ *http.Request) {
		config, err := sources.Config()
		if err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		_, _ = w.Write(config)
	})
	if sources.Pprof {
		mux.HandleFunc("/debug/pprof/", pprof.Index)
		mux.HandleFunc("/debug/pprof/profile", pprof.Profile)
		mux.HandleFunc("/debug/pprof/symbol", pprof.Symbol)
		mux.HandleFunc("/debug/pprof/trace", pprof.Trace)
	}
	return mux
}

func scrape(gatherer prometheus.Gatherer) http.Handler {
	return promhttp.HandlerFor(gatherer, promhttp.HandlerOpts{
		// One odd series must not blank a node's dashboards.
		ErrorHandling:       promhttp.ContinueOnError,
		ErrorLog:            logrus.StandardLogger(),
		MaxRequestsInFlight: maxScrapes,
	})
}

func probe(w http.ResponseWriter, err error) {
	if err != nil {
		http.Error(w, err.Error(), http.StatusServiceUnavailable)
		return
	}
	_, _ = io.WriteString(w, "ok\n")
}
