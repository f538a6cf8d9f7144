package runtime

import (
	"testing"

	"github.com/stretchr/testify/assert"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/proto/statev1"
)

func TestASandboxInAUserNamespaceGetsNoHostGroups(t *testing.T) {
	request := podRequest("pod")
	namespacesOf(request).UsernsOptions = &runtimeapi.UserNamespace{Gids: []*runtimeapi.IDMapping{{HostId: 65536, Length: 65536}}}
	v := viewPod(&statev1.Pod{Namespaces: &statev1.Namespaces{Net: "/net", User: "/user"}, Config: request.GetConfig()})
	assert.Equal(t, map[string]string{firstOpenPort: "0"}, new(Service).guestSysctls(v))

	request.Config.Linux.Sysctls = map[string]string{pingGroups: "5 6"}
	assert.Equal(t, "5 6", new(Service).guestSysctls(v)[pingGroups], "the pod's own range is in its own IDs")
}
