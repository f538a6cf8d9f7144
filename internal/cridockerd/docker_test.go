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
func listsOnly(t *testing.T, labels string, status int) *Node {
	socket := filepath.Join(t.TempDir(), "s")
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: socket})
	require.NoError(t, err)
	server := &httptest.Server{Listener: listener, Config: &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch {
		case strings.HasSuffix(r.URL.Path, "/containers/json"):
			_, _ = fmt.Fprintf(w, `[{"Id": %q, "Names": ["/k8s_app_web_shop_uid_0"], "State": "running", "Labels": {%s}}]`, strings.Repeat("cd", 32), labels)
		case strings.Contains(r.URL.Path, "/containers/"):
			w.WriteHeader(status)
		default:
			_, _ = fmt.Fprint(w, "{}")
		}
	})}}
	server.Start()
	t.Cleanup(server.Close)
	return New(Options{DockerEndpoint: "unix://" + socket, Owner: "/ours"})
}

func TestWhatIsNoFaultOfAPodDoesNotRefuseIt(t *testing.T) {
	inPod := fmt.Sprintf("%q: %q", backend.LabelPodID, podID)
	read := func(labels string, status int) ([]Pod, error) {
		return listsOnly(t, labels, status).Pods(t.Context(), &backend.Facts{}, func(string) bool { return false })
	}
	pods, err := read(inPod, http.StatusNotFound)
	require.NoError(t, err)
	assert.Empty(t, pods, "it was removed after the list")

	_, err = read(inPod, http.StatusInternalServerError)
	assert.ErrorContains(t, err, "inspect container k8s_app_web_shop_uid_0")

	pods, err = read(inPod+`, "io.criserver.owner": "/another"`, http.StatusOK)
	require.NoError(t, err)
	assert.Empty(t, pods, "it is not cri-dockerd's")

	pods, err = read(`"io.kubernetes.sandbox.id": "../../etc"`, http.StatusOK)
	require.NoError(t, err)
	assert.Contains(t, Summary(pods), "does not name its sandbox")
}
