package cridockerd

import (
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/internal/backend"
)

// listsOnly is a Docker that lists one container of a pod, and answers its inspect with this status.
// more are further entries of the list.
func listsOnly(t *testing.T, labels string, status int, more ...string) *Node {
	socket := filepath.Join(t.TempDir(), "s")
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: socket})
	require.NoError(t, err)
	server := &httptest.Server{Listener: listener, Config: &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch {
		case strings.HasSuffix(r.URL.Path, "/containers/json"):
			app := fmt.Sprintf(`{"Id": %q, "Names": ["/k8s_app_web_shop_uid_0"], "State": "running", "Labels": {%s}}`, strings.Repeat("cd", 32), labels)
			_, _ = fmt.Fprintf(w, "[%s]", strings.Join(append([]string{app}, more...), ","))
		case strings.Contains(r.URL.Path, "/containers/"):
			w.WriteHeader(status)
			_, _ = fmt.Fprint(w, `{"Name": "/k8s_app_web_shop_uid_0", "Image": "sha256:aa", "State": {}, "HostConfig": {}, "Config": {}}`)
		default:
			_, _ = fmt.Fprint(w, "{}")
		}
	})}}
	server.Start()
	t.Cleanup(server.Close)
	return New(Options{DockerEndpoint: "unix://" + socket, Owner: "/ours"})
}

func TestOnlyAFaultOfAPodRefusesIt(t *testing.T) {
	inPod := fmt.Sprintf("%q: %q", backend.LabelPodID, podID)
	read := func(labels string, status int, more ...string) ([]Pod, error) {
		return listsOnly(t, labels, status, more...).Pods(t.Context(), &backend.Facts{}, func(string) bool { return false })
	}
	pods, err := read(inPod, http.StatusNotFound)
	require.NoError(t, err)
	assert.Empty(t, pods, "it was removed after the list")

	_, err = read(inPod, http.StatusServiceUnavailable)
	assert.ErrorContains(t, err, "inspect container k8s_app_web_shop_uid_0")

	pods, err = read(inPod, http.StatusInternalServerError)
	require.NoError(t, err)
	assert.Contains(t, Summary(pods), "inspect container k8s_app_web_shop_uid_0", "a damaged container holds up no other pod")

	ourPause := fmt.Sprintf(`{"Id": %q, "Names": ["/k8s_POD_web_shop_uid_0"], "Labels": {%q: %q, %q: "/ours"}}`, podID, LabelType, TypePause, backend.LabelOwner)
	pods, err = read(inPod, http.StatusOK, ourPause)
	require.NoError(t, err)
	assert.Contains(t, Summary(pods), "the criserver of /ours made container k8s_POD_web_shop_uid_0")
	pods, err = read(inPod+`, "io.criserver.owner": "/ours"`, http.StatusOK, ourPause)
	require.NoError(t, err)
	assert.Empty(t, pods, "it is all ours")

	pods, err = read(inPod+`, "io.criserver.owner": "/another"`, http.StatusOK)
	require.NoError(t, err)
	assert.Empty(t, pods, "it is not cri-dockerd's")

	pods, err = read(`"io.kubernetes.sandbox.id": "../../etc"`, http.StatusOK)
	require.NoError(t, err)
	assert.Contains(t, Summary(pods), "does not name its sandbox")
}
