//go:build root

// These tests map ranges of IDs and set kernel.domainname, which an unprivileged user namespace does not allow.

package network

import (
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/criserver/criserver/internal/backend"
)

func TestCreateNamespaces(t *testing.T) {
	for _, withUser := range []bool{false, true} {
		t.Run(fmt.Sprint("user namespace ", withUser), func(t *testing.T) {
			paths := pinPaths(t, withUser)
			require.False(t, Pinned(paths))
			require.NoError(t, CreateNamespaces(paths, "web-0", mapped(200000)))
			require.True(t, Pinned(paths))
			assert.Equal(t, "web-0", sysctlIn(t, paths, "kernel/hostname"))

			want := map[string]string{
				"net/ipv4/ip_local_port_range": "20000 30000",
				"net/ipv4/conf/lo/forwarding":  "1",
				"kernel/shm_rmid_forced":       "1",
				"kernel/sem":                   "250 32000 32 128",
				"fs/mqueue/msg_max":            "77",
				"kernel/domainname":            "example.test",
			}
			before := map[string]string{}
			for file := range want {
				before[file] = sysctlIn(t, backend.Namespaces{}, file)
			}
			require.NoError(t, SetSysctls(paths, want))
			for file, value := range want {
				assert.Equal(t, value, sysctlIn(t, paths, file), file)
				assert.Equal(t, before[file], sysctlIn(t, backend.Namespaces{}, file), "the node's %s", file)
			}

			for _, p := range pinsOf(backend.Namespaces{Net: paths.Net, IPC: paths.IPC, UTS: paths.UTS}) {
				assert.Equal(t, withUser, ownedBy(t, p.path, paths.User), p.kind)
			}
			require.NoError(t, Unpin(paths))
			assert.False(t, Pinned(paths))
			assert.NoFileExists(t, paths.Net)
		})
	}
}

func ownedBy(t *testing.T, namespace, user string) bool {
	file, err := os.Open(namespace)
	require.NoError(t, err)
	defer func() { _ = file.Close() }()
	owner, err := unix.IoctlRetInt(int(file.Fd()), unix.NS_GET_USERNS)
	require.NoError(t, err)
	defer func() { _ = unix.Close(owner) }()
	return sameFile(fmt.Sprint("/proc/self/fd/", owner), user)
}

func TestNoThreadOrChildIsLeftInAPod(t *testing.T) {
	var all sync.WaitGroup
	for i := range 20 {
		paths := pinPaths(t, i%2 == 0)
		all.Go(func() { assert.NoError(t, CreateNamespaces(paths, "pod", mapped(300000))) })
	}
	all.Wait()
	parent := fmt.Sprint("/proc/", os.Getpid())
	name, err := os.Hostname()
	require.NoError(t, err)
	assert.NotEqual(t, "pod", name)
	assert.EventuallyWithT(t, func(t *assert.CollectT) {
		threads, _ := filepath.Glob(parent + "/task/*")
		for _, thread := range threads {
			assert.True(t, sameFile(thread+"/ns/net", parent+"/ns/net"), thread)
		}
	}, 20*time.Second, 10*time.Millisecond)
	_, err = unix.Wait4(-1, nil, unix.WNOHANG, nil)
	assert.ErrorIs(t, err, unix.ECHILD)
}
