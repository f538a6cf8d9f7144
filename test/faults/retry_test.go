package faults

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/criserver/criserver/test/inventory"
)

// The server must answer just before the caller's deadline, or gRPC drops the message. The core's own
// tests cover what becomes of a call that times out, is cancelled or is repeated.
func TestTimeoutTellsTheCallerWhatWasSlow(t *testing.T) {
	n := use(t)
	steps, config := n.intercept(), n.PodConfig(sharedPID, hostPort(8080))
	held := steps.hold(after("portmap ADD", ""))
	// On a busy machine the client's own timer may come first.
	n.waitUntil("a timeout that names its stage", func() bool {
		_, err := n.runPod(n.shortly(), config)
		requireCode(t, codes.DeadlineExceeded, err)
		return strings.Contains(status.Convert(err).Message(), "CNI")
	})
	held.waitCaught()
	held.release()
	require.NoError(t, errorOf(n.runPod(n.ctx(), config)))
	assert.EqualValues(t, 1, held.caught.Load(), "the retry joins the first attempt")
	assert.Len(t, inventory.Leases(), 1)
}
