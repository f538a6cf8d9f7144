package registry

import (
	"context"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func write(t *testing.T, path, text string) string {
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return path
}

func TestTheMostSpecificLoginIsChosen(t *testing.T) {
	path := write(t, t.TempDir()+"/config.json", byteOrderMark+`{"auths": {
		"https://index.docker.io/v1/": {"username": "hub"},
		"quay.example/a": {"username": "a"}, "quay.example/a/b": {"username": "b"}, "https://quay.example/v2/": {"username": "host"},
		"echoed.example:443": {"auth": "bWU6c2VjcmV0Cg=="}
	}}`+"\r\n")
	for _, c := range []struct{ host, repository, want string }{
		{"docker.io", "library/web", "hub"}, {"registry-1.docker.io", "library/web", "hub"},
		{"quay.example", "a/app", "a"}, {"quay.example", "a/b", "b"}, {"quay.example", "ab/app", "host"},
		{"quay.example:5000", "a/app", ""}, {"sub.quay.example", "a/app", ""},
	} {
		login, err := Lookup(t.Context(), path, c.host, c.repository)
		require.NoError(t, err)
		assert.Equal(t, c.want, login.Username, c)
	}
	login, err := Lookup(t.Context(), path, "echoed.example", "app")
	require.NoError(t, err)
	assert.Equal(t, "secret", login.Password)
}

func TestALoginForOnePathServesNoOther(t *testing.T) {
	path := write(t, t.TempDir()+"/config.json", `{"auths": {"quay.example/team-a": {"username": "a"}}}`)
	login, err := Lookup(t.Context(), path, "quay.example", "team-b/app")
	require.NoError(t, err)
	assert.Empty(t, login.Username)

	login, err = LookupOnHost(t.Context(), path, "quay.example", "pause")
	require.NoError(t, err)
	assert.Equal(t, "a", login.Username, "the pause image's file has always been read this way")
}

func TestALookupEndsWithItsCaller(t *testing.T) {
	path := t.TempDir() + "/fifo"
	require.NoError(t, unix.Mkfifo(path, 0o600))
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, err := Lookup(ctx, path, "registry.example", "app")
	require.ErrorIs(t, err, context.Canceled)
	require.NoError(t, os.WriteFile(path, nil, 0o600))
}

func TestABadFileOfLoginsIsPlacedAndNotQuoted(t *testing.T) {
	for text, want := range map[string]string{
		"{\r\n\"auths\": {\r\n\"a\": hunter2}}":  ":3 does not parse: it is not a Docker config.json",
		"{\n\"auths\": [\"hunter2\"]}":           ":2 does not parse",
		"{\n\"auths\": {\"hunter2\": {}\n":       ":2 does not parse",
		`{"auths": {"a": {"auth": "hunter2!"}}}`: ` does not parse: an "auth" is not the base64`,
		"\xff\xfe{\x00}\x00":                     "it is not UTF-8",
	} {
		path := write(t, t.TempDir()+"/config.json", text)
		err := Settings{GlobalLogins: path}.Faults(t.Context())
		require.ErrorIs(t, err, ErrMalformed, text)
		assert.ErrorContains(t, err, "global-credentials-file: "+path)
		assert.ErrorContains(t, err, want)
		assert.NotContains(t, err.Error(), "hunter2")
	}
}

func TestHostDirs(t *testing.T) {
	const mirror = "[host.\"https://mirror.example\"]\r\n"
	root := t.TempDir()
	write(t, root+"/README", "")
	write(t, root+"/_default/hosts.toml", "\r\n"+mirror)
	dirs := ListHostDirs(t.Context(), []string{root + "/absent", root})
	assert.Equal(t, []HostDir{{Path: root + "/_default", Endpoints: []string{"https://mirror.example", "the registry itself"}}}, dirs)

	for text, want := range map[string]string{
		mirror + "skip_verify = yes\n":         "hosts.toml:2 does not parse",
		mirror + "\ncapabilities = \"pull\"\n": "hosts.toml:3 does not parse",
		mirror + "capabilities = [\"pul\"]\n":  "hosts.toml does not parse: unknown capability pul",
		mirror + "ca = \"absent.pem\"\n":       "absent.pem",
		byteOrderMark + mirror:                 "no byte-order mark",
	} {
		write(t, root+"/registry.example_5000_/hosts.toml", text)
		err := Settings{HostsDirs: []string{root}}.Faults(t.Context())
		require.ErrorContains(t, err, root+"/registry.example_5000_", text)
		assert.ErrorContains(t, err, want)
	}
}
