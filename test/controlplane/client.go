package controlplane

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"testing"

	"github.com/criserver/criserver/test/testbed"
)

// Answers is a check, for [testbed.Node.StartProcess], that a URL of the node can be read.
func (p *ControlPlane) Answers(url string) func(context.Context) error {
	return func(ctx context.Context) error {
		_, err := p.Fetch(ctx, url)
		return err
	}
}

// dialAPIServer trusts the certificate that the API server makes as it starts.
func (p *ControlPlane) dialAPIServer(ctx context.Context, network, address string) (net.Conn, error) {
	certificate, err := os.ReadFile(p.file("apiserver.crt"))
	if err != nil {
		return nil, err
	}
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(certificate)
	return (&tls.Dialer{Config: &tls.Config{RootCAs: roots}}).DialContext(ctx, network, address)
}

// Fetch reads a URL of the node. Polling through kubectl would take most of a core.
func (p *ControlPlane) Fetch(ctx context.Context, url string) ([]byte, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, http.NoBody)
	if err != nil {
		return nil, err
	}
	if strings.HasPrefix(url, APIServer) {
		request.Header.Set("Authorization", "Bearer "+p.token)
	} else {
		// A pod's address or host port is to be reached anew.
		request.Close = true
	}
	response, err := p.client.Do(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err == nil && response.StatusCode != http.StatusOK {
		err = fmt.Errorf("%s: %s: %s", url, response.Status, body)
	}
	return body, err
}

// WaitFor polls an API path until check accepts the object, and returns that object.
func WaitFor[Object any](t testing.TB, p *ControlPlane, what, path string, check func(*Object) error) *Object {
	t.Helper()
	var object *Object
	testbed.Eventually(t, what, func() error {
		body, err := p.Fetch(context.Background(), APIServer+path)
		if err != nil {
			return err
		}
		object = new(Object)
		if err := json.Unmarshal(body, object); err != nil {
			return err
		}
		return check(object)
	})
	return object
}
