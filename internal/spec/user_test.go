package spec_test

import (
	"context"
	"testing"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/spec"
)

type request = runtimeapi.LinuxContainerSecurityContext

func id(value int64) *runtimeapi.Int64Value { return &runtimeapi.Int64Value{Value: value} }

func TestResolve(t *testing.T) {
	reads := 0
	resolver := spec.NewUsers(func(context.Context, *backend.Image) (backend.Accounts, error) {
		reads++
		return backend.Accounts{
			Passwd: []byte("root:x:0:0::/:\napp:x:1000:100::/:\n"),
			Group:  []byte("root:x:0:\nwheel:x:10:root\nusers:x:100:\nvideo:x:44:other,app\n"),
		}, nil
	})
	resolve := func(imageUser string, asked *request) (*runtimeapi.LinuxContainerUser, error) {
		return resolver.Resolve(t.Context(), &backend.Image{ID: "one", Config: ocispec.ImageConfig{User: imageUser}}, asked, asked.GetRunAsUsername())
	}
	for name, c := range map[string]struct {
		imageUser string
		asked     *request
		uid       int64
		groups    []int64
	}{
		"nothing asked":      {groups: []int64{0, 10}},
		"image user":         {imageUser: "app", uid: 1000, groups: []int64{100, 44}},
		"image user, group":  {imageUser: "app:wheel", uid: 1000, groups: []int64{10, 44}},
		"uid beats image":    {imageUser: "app:wheel", asked: &request{RunAsUser: id(5)}, uid: 5, groups: []int64{0}},
		"name and group":     {asked: &request{RunAsUsername: "app", RunAsGroup: id(7)}, uid: 1000, groups: []int64{7, 44}},
		"merge, no repeats":  {asked: &request{RunAsUser: id(1000), SupplementalGroups: []int64{100, 44, 9}}, uid: 1000, groups: []int64{100, 9, 44}},
		"strict skips image": {asked: &request{RunAsUser: id(1000), SupplementalGroups: []int64{9}, SupplementalGroupsPolicy: 1}, uid: 1000, groups: []int64{100, 9}},
	} {
		got, err := resolve(c.imageUser, c.asked)
		require.NoError(t, err, name)
		assert.EqualExportedValues(t, &runtimeapi.LinuxContainerUser{Uid: c.uid, Gid: c.groups[0], SupplementalGroups: c.groups}, got, name)
	}
	_, err := resolve("", &request{RunAsUsername: "ghost"})
	require.ErrorIs(t, err, errclass.Invalid)
	require.ErrorContains(t, err, "run_as_username")
	assert.Equal(t, 1, reads)
}
