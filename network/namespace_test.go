package network

import (
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/host/nsthread"
)

func pinPaths(t *testing.T, withUser bool) backend.Namespaces {
	dir := filepath.Join(t.TempDir(), "not", "made", "yet")
	paths := backend.Namespaces{Net: dir + "/net", IPC: dir + "/ipc", UTS: dir + "/uts"}
	if withUser {
		paths.User = dir + "/user"
	}
	t.Cleanup(func() { assert.NoError(t, Unpin(paths)) })
	return paths
}

func inside(t *testing.T, paths backend.Namespaces, work func() error) {
	t.Helper()
	paths.User = ""
	require.NoError(t, nsthread.Run(func() error {
		if err := join(paths); err != nil {
			return err
		}
		return work()
	}))
}

func sysctlIn(t *testing.T, paths backend.Namespaces, file string) string {
	t.Helper()
	var text []byte
	inside(t, paths, func() (err error) {
		text, err = os.ReadFile("/proc/sys/" + file)
		return err
	})
	return strings.Join(strings.Fields(string(text)), " ")
}

func mapped(hostID uint32) *runtimeapi.UserNamespace {
	ids := []*runtimeapi.IDMapping{{HostId: hostID, Length: 65536}}
	return &runtimeapi.UserNamespace{Uids: ids, Gids: ids}
}

func TestAReusedThreadLeavesThePod(t *testing.T) {
	paths := pinPaths(t, false)
	require.NoError(t, CreateNamespaces(paths, "pod", nil))
	for range 20 {
		require.NoError(t, nsthread.InNetwork(paths.Net, func() error {
			assert.True(t, sameFile(ownNamespaces+"/net", paths.Net))
			assert.False(t, sameFile("/proc/self/ns/net", paths.Net), "the main thread was used")
			return nil
		}))
	}
	require.ErrorIs(t, nsthread.InNetwork(paths.Net+"-gone", nil), unix.ENOENT)
	assert.EventuallyWithT(t, func(t *assert.CollectT) {
		threads, _ := filepath.Glob("/proc/self/task/*")
		for _, thread := range threads {
			assert.False(t, sameFile(thread+"/ns/net", paths.Net), thread)
		}
	}, patience, poll)
}

func TestBadNamespaceRequestsLeaveNothing(t *testing.T) {
	overlapping := mapped(200000)
	overlapping.Uids = append(overlapping.Uids, overlapping.Uids[0])
	for name, request := range map[string]struct {
		hostname string
		user     *runtimeapi.UserNamespace
	}{"hostname": {strings.Repeat("x", 65), mapped(200000)}, "uids and gids": {"pod", nil}, "overlap": {"pod", overlapping}} {
		paths := pinPaths(t, true)
		err := CreateNamespaces(paths, request.hostname, request.user)
		require.ErrorIs(t, err, errclass.Invalid, name)
		require.ErrorContains(t, err, name)
		assert.NoFileExists(t, paths.User)
	}
}

func TestPinsOutliveThePauseProcess(t *testing.T) {
	pause := exec.CommandContext(t.Context(), "sleep", "600")
	pause.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWNET | unix.CLONE_NEWIPC}
	require.NoError(t, pause.Start())
	paths := pinPaths(t, false)

	require.ErrorContains(t, PinNamespaces(paths, pause.Process.Pid), "node's uts namespace")
	assert.NoFileExists(t, paths.Net)

	paths.UTS = ""
	require.NoError(t, PinNamespaces(paths, pause.Process.Pid))
	require.NoError(t, pause.Process.Kill())
	require.Error(t, pause.Wait())
	assert.True(t, Pinned(paths))
	inside(t, paths, func() error {
		lo, err := net.InterfaceByName("lo")
		if err == nil {
			assert.NotZero(t, lo.Flags&net.FlagUp)
		}
		return err
	})
	require.Error(t, PinNamespaces(pinPaths(t, false), pause.Process.Pid))
}

func TestDial(t *testing.T) {
	paths := pinPaths(t, false)
	require.NoError(t, CreateNamespaces(paths, "pod", nil))
	for port, address := range map[int32]string{80: "127.0.0.1:80", 81: "[::1]:81"} {
		var listener net.Listener
		inside(t, paths, func() (err error) {
			listener, err = new(net.ListenConfig).Listen(t.Context(), "tcp", address)
			return err
		})
		conn, err := Dial(t.Context(), paths.Net, port)
		require.NoError(t, err)
		accepted, err := listener.Accept()
		require.NoError(t, err)
		assert.Equal(t, address, conn.RemoteAddr().String())
		for _, open := range []io.Closer{conn, accepted, listener} {
			require.NoError(t, open.Close())
		}
	}
	_, err := Dial(t.Context(), paths.Net, 82)
	require.ErrorIs(t, err, unix.ECONNREFUSED)
	_, err = Dial(t.Context(), paths.Net, 65536)
	require.ErrorIs(t, err, errclass.Invalid)
	_, err = Dial(t.Context(), paths.Net+"-gone", 80)
	require.ErrorIs(t, err, unix.ENOENT)
}

func TestValidateSysctls(t *testing.T) {
	for _, c := range []struct {
		name                     string
		hostNetwork, hostIPC, ok bool
	}{
		{name: "net.ipv4.tcp_syncookies", hostIPC: true, ok: true},
		{name: "net/ipv4/conf/eth0.100/rp_filter", ok: true},
		{name: "kernel.shmmax", hostNetwork: true, ok: true},
		{name: "net.ipv4.tcp_syncookies", hostNetwork: true},
		{name: "kernel.domainname", hostNetwork: true},
		{name: "fs.mqueue.msg_max", hostIPC: true},
		{name: "vm.swappiness"},
		{name: "kernel.hostname"},
		{name: "net/../vm/swappiness"},
		{name: "net.//.vm.swappiness"},
		{name: "net..ipv4"},
		{name: ""},
	} {
		err := ValidateSysctls(map[string]string{c.name: "1"}, c.hostNetwork, c.hostIPC)
		if c.ok {
			require.NoError(t, err, c.name)
		} else {
			require.ErrorIs(t, err, errclass.Invalid, c.name)
			require.ErrorContains(t, err, c.name)
		}
	}
	file, _, err := parseSysctl("net.ipv4.conf.eth0/100.rp_filter")
	require.NoError(t, err)
	assert.Equal(t, "net/ipv4/conf/eth0.100/rp_filter", file)
}

func TestSetSysctlsRefusals(t *testing.T) {
	paths := pinPaths(t, false)
	paths.IPC = ""
	require.NoError(t, CreateNamespaces(paths, "pod", nil))
	for name, value := range map[string]string{"kernel.shmmni": "99", "net.ipv4.no_such": "1", "net.ipv4.ip_forward": "yes", "net.ipv4": "1"} {
		err := SetSysctls(paths, map[string]string{name: value})
		require.ErrorIs(t, err, errclass.Invalid, name)
		require.ErrorContains(t, err, name)
	}
}

func TestAnEmptySysctlValueChangesNothing(t *testing.T) {
	paths := pinPaths(t, false)
	require.NoError(t, CreateNamespaces(paths, "pod", nil))
	before := sysctlIn(t, paths, "net/ipv4/tcp_syncookies")
	require.NoError(t, SetSysctls(paths, map[string]string{"net.ipv4.tcp_syncookies": ""}))
	assert.Equal(t, before, sysctlIn(t, paths, "net/ipv4/tcp_syncookies"))
}
