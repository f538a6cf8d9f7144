package testbed

import (
	"fmt"
	"net/http"
	"strings"
)

// The credentials that [BasicAuthHost] and [BearerAuthHost] accept.
const (
	Username      = "testbed-user"
	Password      = "testbed:pass word"
	IdentityToken = "testbed-identity-token"
	RegistryToken = "testbed-registry-token"
)

// admit reports whether the request may go on to the store. If not, it has been answered.
func admit(w http.ResponseWriter, request *http.Request) bool {
	switch strings.TrimSuffix(request.Host, ":443") {
	case BasicAuthHost:
		if hasPassword(request) {
			return true
		}
		challenge(w, `Basic realm="testbed"`)
	case BearerAuthHost:
		switch {
		case request.URL.Path == "/token":
			issueToken(w, request)
		case request.Header.Get("Authorization") == "Bearer "+RegistryToken:
			return true
		default:
			challenge(w, fmt.Sprintf(`Bearer realm="https://%s/token",service="testbed"`, BearerAuthHost))
		}
	default:
		return true
	}
	return false
}

func hasPassword(request *http.Request) bool {
	username, password, _ := request.BasicAuth()
	return username == Username && password == Password
}

// issueToken serves both the GET form of the token exchange and the OAuth2 one.
func issueToken(w http.ResponseWriter, request *http.Request) {
	form := request.PostFormValue
	if !hasPassword(request) && form("refresh_token") != IdentityToken && (form("username") != Username || form("password") != Password) {
		challenge(w, `Basic realm="testbed"`)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	_, _ = fmt.Fprintf(w, `{"token": %[1]q, "access_token": %[1]q, "expires_in": 300}`, RegistryToken)
}

func challenge(w http.ResponseWriter, scheme string) {
	w.Header().Set("WWW-Authenticate", scheme)
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(http.StatusUnauthorized)
	_, _ = fmt.Fprint(w, `{"errors": [{"code": "UNAUTHORIZED", "message": "authentication required"}]}`)
}
