package runtime

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/backend/fake"
	"github.com/criserver/criserver/internal/errclass"
)

func TestAnUntrustedPodGetsItsHandlerOrIsRefused(t *testing.T) {
	untrusted := func(request *runtimeapi.RunPodSandboxRequest) {
		request.Config.Annotations = map[string]string{"io.kubernetes.cri.untrusted-workload": "true"}
	}
	onBoth(t, func(t *testing.T, r *rig) {
		refused := func(why string, options ...podOption) {
			t.Helper()
			_, err := r.tryRunPod(t.Context(), "refused", options...)
			require.ErrorIs(t, err, errclass.Invalid)
			assert.ErrorContains(t, err, why)
		}
		refused(`needs a runtime handler named "untrusted"`, untrusted)

		r.setHandlers(backend.Handlers{Entries: map[string]backend.HandlerEntry{"untrusted": {Runtime: backend.HandlerRuntime{Type: fake.SandboxedHandler}}}})
		assert.True(t, r.nextHandler(r.runPod("untrusted", untrusted), "app").Sandboxed)
		assert.False(t, r.nextHandler(r.runPod("plain"), "app").Sandboxed)
		refused("cannot use the node's network", untrusted, hostNetwork)
		refused("but the pod names", untrusted, sandboxedHandler)
	})
}
