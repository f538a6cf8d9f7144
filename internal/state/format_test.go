package state

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"
)

// Each fixture is the state of a real server with one pod, a running container and an exited one.
// Beside each record is what it must read as. Every later release must pass this unchanged.
func TestFormat1OpensWhole(t *testing.T) {
	for _, backend := range []string{"docker", "containerd"} {
		root := t.TempDir()
		require.NoError(t, os.CopyFS(root, os.DirFS(filepath.Join("testdata", "format-1", backend))))
		store := open(t, root)
		readsAs := func(got proto.Message, path string) {
			text, err := os.ReadFile(path + ".textproto")
			require.NoError(t, err)
			want := got.ProtoReflect().New().Interface()
			require.NoError(t, prototext.Unmarshal(text, want))
			assert.True(t, proto.Equal(want, got), "%s reads as %v", path, got)
		}

		node, err := ReadNode(root)
		require.NoError(t, err)
		readsAs(node, filepath.Join(root, nodeFile))

		pods, damaged, err := store.Pods.Load()
		require.NoError(t, err)
		require.Empty(t, damaged)
		require.Len(t, pods, 1)
		readsAs(pods[0], filepath.Join(store.Pods.Dir(pods[0].GetKey()), recordFile))

		containers, damaged, err := store.Containers.Load()
		require.NoError(t, err)
		require.Empty(t, damaged)
		require.Len(t, containers, 2)
		for _, container := range containers {
			readsAs(container, filepath.Join(store.Containers.Dir(container.GetKey()), recordFile))
		}
	}
}
