package state

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	"github.com/criserver/criserver/proto/statev1"
)

func open(t *testing.T, root string) *Store {
	t.Helper()
	store, err := Open(root)
	require.NoError(t, err)
	t.Cleanup(func() { _ = store.Close() })
	return store
}

func TestRootIsPrivateAndLocked(t *testing.T) {
	root := t.TempDir()
	require.NoError(t, os.Chmod(root, 0o755))
	first := open(t, root)
	info, err := os.Stat(root)
	require.NoError(t, err)
	assert.Equal(t, os.FileMode(0o700), info.Mode().Perm())

	_, err = Open(root)
	require.ErrorContains(t, err, "another criserver")
	require.NoError(t, first.Close())
	open(t, root)
}

func TestDamageIsReportedAndNeverFatal(t *testing.T) {
	store := open(t, t.TempDir())
	save := func() (key, path string) {
		key = NewKey()
		require.NoError(t, store.Pods.Save(&statev1.Pod{Key: key, Hostname: "a-name-long-enough-to-cut"}))
		require.NoError(t, os.WriteFile(filepath.Join(store.Pods.Dir(key), "hosts"), nil, 0o600))
		return key, filepath.Join(store.Pods.Dir(key), recordFile)
	}
	healthy, healthyPath := save()
	whole, err := os.ReadFile(healthyPath)
	require.NoError(t, err)

	var broken []string
	for _, damage := range []func(path string) error{
		func(path string) error { return os.Truncate(path, int64(len(whole)-5)) },
		func(path string) error { return os.Truncate(path, 0) },
		func(path string) error { return os.WriteFile(path, whole, 0o600) },
		func(path string) error { return os.WriteFile(path, make([]byte, 4096), 0o600) },
		os.Remove,
	} {
		key, path := save()
		require.NoError(t, damage(path))
		broken = append(broken, key)
	}
	bare := store.Pods.Dir(NewKey())
	require.NoError(t, os.Mkdir(bare, 0o700))
	require.NoError(t, os.WriteFile(store.Pods.Dir("notes.txt"), nil, 0o600))

	records, damaged, err := store.Pods.Load()
	require.NoError(t, err)
	require.Len(t, records, 1)
	assert.Equal(t, healthy, records[0].GetKey())
	assert.ElementsMatch(t, broken, damaged)
	assert.NoDirExists(t, bare)
	for _, key := range damaged {
		require.NoError(t, store.Pods.Delete(key))
		assert.NoDirExists(t, store.Pods.Dir(key))
	}
}

func TestNewerFormatIsRefusedAndLeftAlone(t *testing.T) {
	const newer = "criserver 2 laid out in some other way"
	store := open(t, t.TempDir())
	key := NewKey()
	require.NoError(t, store.Containers.Save(&statev1.Container{Key: key}))
	path := filepath.Join(store.Containers.Dir(key), recordFile)
	require.NoError(t, os.WriteFile(path, []byte(newer), 0o600))

	_, _, err := store.Containers.Load()
	require.ErrorIs(t, err, ErrNewerFormat)
	require.ErrorContains(t, err, path)
	left, err := os.ReadFile(path)
	require.NoError(t, err)
	assert.Equal(t, newer, string(left))

	root := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(root, nodeFile), []byte(newer), 0o600))
	_, err = Open(root)
	require.ErrorIs(t, err, ErrNewerFormat)
	assert.NoDirExists(t, filepath.Join(root, "pods"))
}

func TestOnlyKeysAreFileNames(t *testing.T) {
	assert.True(t, IsKey(NewKey()))
	for _, text := range []string{"", "abc", strings.Repeat("g", 64), "../" + strings.Repeat("a", 61)} {
		assert.False(t, IsKey(text), text)
	}
}

func FuzzDecode(f *testing.F) {
	whole, err := encode(&statev1.Container{Key: "key", Labels: map[string]string{"a": "b"}, ExitCode: 3})
	require.NoError(f, err)
	for _, seed := range [][]byte{whole, whole[:len(whole)-1], nil, []byte("criserver 1 00000000\n"), []byte("criserver 99999999999999999999")} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		var first, second statev1.Container
		if decode(data, &first) != nil {
			return
		}
		again, err := encode(&first)
		require.NoError(t, err)
		require.NoError(t, decode(again, &second))
		require.True(t, proto.Equal(&first, &second))
	})
}
