package image

import (
	"encoding/base64"
	"errors"
	"slices"
	"strings"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
)

// credentialsOf reads every form of AuthConfig. A user name wins over the combined field.
func credentialsOf(auth *runtimeapi.AuthConfig) (backend.Credentials, error) {
	credentials := backend.Credentials{
		Username:      auth.GetUsername(),
		Password:      auth.GetPassword(),
		IdentityToken: auth.GetIdentityToken(),
		RegistryToken: auth.GetRegistryToken(),
	}
	if credentials.Username != "" || auth.GetAuth() == "" {
		return credentials, nil
	}
	decoded, err := base64.RawStdEncoding.DecodeString(strings.TrimRight(strings.TrimSpace(auth.GetAuth()), "="))
	username, password, found := strings.Cut(string(decoded), ":")
	if err != nil || !found {
		return backend.Credentials{}, errclass.Invalid.Errorf("auth.auth is not the base64 of username:password")
	}
	// `echo user:password | base64` leaves a newline, which no password holds.
	credentials.Username, credentials.Password = username, strings.TrimRight(password, "\x00\r\n")
	return credentials, nil
}

// redact removes secrets that a registry or a daemon echoed, since errors reach logs and pod events.
func redact(err error, logins []backend.Credentials) error {
	var secrets []string
	for _, login := range logins {
		secrets = append(secrets, login.Password, login.IdentityToken, login.RegistryToken)
		if login.Password != "" {
			secrets = append(secrets, base64.RawStdEncoding.EncodeToString([]byte(login.Username+":"+login.Password)))
		}
	}
	// One secret may be a part of another.
	slices.SortFunc(secrets, func(a, b string) int { return len(b) - len(a) })
	text := err.Error()
	for _, secret := range secrets {
		if secret != "" {
			text = strings.ReplaceAll(text, secret, "(redacted)")
		}
	}
	if text == err.Error() {
		return err
	}
	return errclass.Class(errclass.Code(err)).Wrap(errors.New(text))
}
