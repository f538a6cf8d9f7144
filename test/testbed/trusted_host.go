package testbed

import (
	"crypto/tls"
	"testing"

	"github.com/stretchr/testify/require"
)

// TrustedHost makes host a name of the node's loopback, and returns the TLS configuration for a server of that
// name. Only programs that start afterwards trust its certificate.
func TrustedHost(t testing.TB, host string) *tls.Config {
	t.Helper()
	certificate, err := issueCertificate("/etc/ssl/certs/criserver-testbed-"+host+".pem", host)
	require.NoError(t, err)
	require.NoError(t, resolveToLoopback([]string{host}))
	return &tls.Config{Certificates: []tls.Certificate{certificate}}
}
