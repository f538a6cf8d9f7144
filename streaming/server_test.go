package streaming

import (
	"context"
	"io"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"k8s.io/client-go/tools/remotecommand"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
)

func TestURLsAreAbsolute(t *testing.T) {
	for address, host := range map[string]string{"": `127\.0\.0\.1`, "127.0.0.2": `127\.0\.0\.2`, "127.0.0.3:0": `127\.0\.0\.3`} {
		server, err := Listen(address)
		require.NoError(t, err)
		assert.Regexp(t, `^http://`+host+`:[1-9]\d*/exec/\w{26}$`, execURL(t, server, remotecommand.StreamOptions{Stdout: io.Discard}))
		require.NoError(t, server.Close())
	}
	_, err := Listen("127.0.0.1:port")
	require.ErrorContains(t, err, "--streaming-bind-addr")
}

func TestATokenWorksOnceAndForOneKind(t *testing.T) {
	server := serve(t, func(context.Context, backend.Streams) (int, error) { return 0, nil })
	options := remotecommand.StreamOptions{Stdout: io.Discard}
	address, p := execURL(t, server, options), currentProtocols["SPDY"]
	require.ErrorContains(t, p.stream(t.Context(), strings.Replace(address, "/exec/", "/attach/", 1), options), "unknown, used or expired")
	require.NoError(t, p.stream(t.Context(), address, options))
	require.ErrorContains(t, p.stream(t.Context(), address, options), "unknown, used or expired")
}

func TestTokensAreLimitedAndExpire(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var table tokens
		var path string
		var err error
		for range maxTokens {
			path, err = table.issue("exec", nil)
			require.NoError(t, err)
		}
		_, err = table.issue("exec", nil)
		require.ErrorIs(t, err, errclass.Exhausted)

		time.Sleep(tokenLifetime + time.Second)
		_, found := table.redeem(path)
		assert.False(t, found)
		_, err = table.issue("exec", nil)
		require.NoError(t, err)
	})
}

func TestBadRequestsNameTheField(t *testing.T) {
	server := serve(t, nil)
	failure := func(_ any, err error) error { return err }
	for field, err := range map[string]error{
		"container_id":   failure(server.GetExec(nil)),
		"cmd":            failure(server.GetExec(&runtimeapi.ExecRequest{ContainerId: "c", Stdout: true})),
		"tty and stderr": failure(server.GetAttach(&runtimeapi.AttachRequest{ContainerId: "c", Tty: true, Stderr: true})),
		"one of stdin":   failure(server.GetAttach(&runtimeapi.AttachRequest{ContainerId: "c"})),
		"pod_sandbox_id": failure(server.GetPortForward(nil)),
		"port[1]":        failure(server.GetPortForward(&runtimeapi.PortForwardRequest{PodSandboxId: "p", Port: []int32{80, 65536}})),
	} {
		require.ErrorIs(t, err, errclass.Invalid)
		require.ErrorContains(t, err, field)
	}
}
