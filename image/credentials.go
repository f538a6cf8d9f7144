package image

import (
	"bytes"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/docker/cli/cli/config/configfile"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
)

const (
	dockerHub = "docker.io"
	// dockerHubKey is the name under which `docker login` stores Docker Hub.
	dockerHubKey = "https://index.docker.io/v1/"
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

// registryHost reduces a server address, which may be a URL, to a form that can be compared.
func registryHost(address string) string {
	host := strings.ToLower(strings.TrimSpace(address))
	if _, rest, found := strings.Cut(host, "://"); found {
		host = rest
	}
	host, _, _ = strings.Cut(host, "/")
	host = strings.TrimSuffix(host[strings.LastIndex(host, "@")+1:], ":443")
	if host == "index.docker.io" || host == "registry-1.docker.io" {
		return dockerHub
	}
	return host
}

// fileCredentials reads a Docker config.json each time, so that a renewed login needs no restart.
func fileCredentials(ctx context.Context, path, registry string) (backend.Credentials, error) {
	if path == "" {
		return backend.Credentials{}, nil
	}
	// The file may name a credential helper, which the library runs with no time limit
	// (client/command.go in docker-credential-helpers).
	var credentials backend.Credentials
	done := make(chan error, 1)
	go func() {
		var err error
		credentials, err = readCredentials(path, registry)
		done <- err
	}()
	select {
	case err := <-done:
		if err != nil {
			return backend.Credentials{}, fmt.Errorf("--image-credentials-file %s: %w", path, err)
		}
		return credentials, nil
	case <-ctx.Done():
		return backend.Credentials{}, fmt.Errorf("--image-credentials-file %s, or its credential helper, gave no answer: %w", path, ctx.Err())
	}
}

func readCredentials(path, registry string) (backend.Credentials, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return backend.Credentials{}, err
	}
	file := configfile.New(path)
	if err := file.LoadFromReader(bytes.NewReader(bytes.TrimPrefix(text, []byte("\uFEFF")))); err != nil {
		// The parser's own message can quote the file.
		return backend.Credentials{}, errors.New(`it is not a Docker config.json, such as {"auths": {"HOST": {"auth": "BASE64"}}}`)
	}
	key := registry
	if registry == dockerHub {
		key = dockerHubKey
	}
	if _, exact := file.AuthConfigs[key]; !exact && file.CredentialHelpers[key] == "" {
		for address := range file.AuthConfigs {
			if registryHost(address) == registryHost(registry) {
				key = address
			}
		}
	}
	auth, err := file.GetAuthConfig(key)
	if err != nil {
		return backend.Credentials{}, err
	}
	return backend.Credentials{Username: auth.Username, Password: auth.Password, IdentityToken: auth.IdentityToken, RegistryToken: auth.RegistryToken}, nil
}

// redact removes secrets that a registry or a daemon echoed, since errors reach logs and pod events.
func redact(err error, credentials backend.Credentials) error {
	if err == nil {
		return nil
	}
	secrets := []string{credentials.Password, credentials.IdentityToken, credentials.RegistryToken}
	if credentials.Password != "" {
		secrets = append(secrets, base64.RawStdEncoding.EncodeToString([]byte(credentials.Username+":"+credentials.Password)))
	}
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
