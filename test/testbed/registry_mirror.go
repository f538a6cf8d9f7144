package testbed

import (
	"net/http"
	"net/http/httptest"
	"sync/atomic"
)

// Mirror is a further server on the node's loopback, over plain HTTP, that has every image of the registry.
type Mirror struct {
	// URL is http://Host.
	URL, Host string
	// Requests counts all requests, Logins those with an Authorization header, and Served those that it let through.
	Requests, Logins, Served atomic.Int32
}

// Mirror runs a mirror until the test ends. gate reports whether a request may go on, and answers it if not.
func (r *Registry) Mirror(gate func(http.ResponseWriter, *http.Request) bool) *Mirror {
	mirror := &Mirror{}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		mirror.Requests.Add(1)
		if request.Header.Get("Authorization") != "" {
			mirror.Logins.Add(1)
		}
		if gate(w, request) {
			mirror.Served.Add(1)
			r.server.store.ServeHTTP(w, request)
		}
	}))
	r.t.Cleanup(server.Close)
	mirror.URL, mirror.Host = server.URL, server.Listener.Addr().String()
	return mirror
}

// WantsLogin is a mirror's gate that asks for [Username] and [Password], and takes [RegistryToken] too.
func WantsLogin(w http.ResponseWriter, request *http.Request) bool {
	if hasPassword(request) || request.Header.Get("Authorization") == "Bearer "+RegistryToken {
		return true
	}
	challenge(w, `Basic realm="mirror"`)
	return false
}

// Answers returns a mirror's gate that refuses every request with a status.
func Answers(status int) func(http.ResponseWriter, *http.Request) bool {
	return func(w http.ResponseWriter, _ *http.Request) bool {
		w.WriteHeader(status)
		return false
	}
}
