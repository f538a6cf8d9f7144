package node

import (
	"net"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/moby/sys/atomicwriter"
	"github.com/prometheus/procfs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestDisk(t *testing.T) {
	dir := t.TempDir()
	file, link := filepath.Join(dir, "a/b/file"), filepath.Join(dir, "link")
	require.NoError(t, Disk{}.Write(file, &Content{Data: []byte("old"), Mode: 0o600}))
	require.NoError(t, os.Symlink(file, link))

	want := &Content{Data: []byte{}, Mode: 0o640}
	require.NoError(t, Disk{}.Write(link, want))
	got, err := Disk{}.Read(file)
	require.NoError(t, err)
	assert.Equal(t, want, got, "the link was followed")

	for range 2 {
		require.NoError(t, Disk{}.Write(file, nil))
	}
	got, err = Disk{}.Read(file)
	require.NoError(t, err)
	assert.Nil(t, got)
}

func TestTheDraftOfAKilledWriteIsRemoved(t *testing.T) {
	for name, next := range map[string]func(path string) error{
		"Write":        func(path string) error { return Disk{}.Write(path, &Content{Mode: 0o600}) },
		"Remove":       func(path string) error { return Disk{}.Write(path, nil) },
		"RemoveDrafts": Disk{}.RemoveDrafts,
	} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			file, other := filepath.Join(dir, "a.conf"), filepath.Join(dir, ".tmp-a.conf.bak1")
			require.NoError(t, os.WriteFile(other, nil, 0o600))
			// A writer that is never closed leaves what a killed one does.
			killed, err := atomicwriter.New(file, 0o600)
			require.NoError(t, err)
			_, err = killed.Write([]byte("secret"))
			require.NoError(t, err)

			require.NoError(t, next(file))
			left, err := filepath.Glob(filepath.Join(dir, ".*"))
			require.NoError(t, err)
			assert.Equal(t, []string{other}, left)
		})
	}
}

func TestLock(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "state")
	first, err := Lock(dir)
	require.NoError(t, err)
	_, err = Lock(dir)
	require.ErrorContains(t, err, "another criserver migrate")

	require.NoError(t, first.Close())
	second, err := Lock(dir)
	require.NoError(t, err)
	require.NoError(t, second.Close())
}

func TestParseUnit(t *testing.T) {
	assert.Equal(t, Unit{
		Name: "kubelet.service", Loaded: true, Active: true, Enabled: true, MainPID: 7,
		Files: []string{"/lib/kubelet.service", "/lib/1.conf", "/etc/2.conf"}, EnvironmentFiles: []string{"/a.env", "/my b.env"},
		Sockets: []string{"a.socket"}, Requires: []string{"b.service", "sysinit.target"}, Needs: []string{"c.service"}, Dependents: []string{"d.service"},
	}, parseUnit(`MainPID=7
EnvironmentFiles=/a.env (ignore_errors=yes)
EnvironmentFiles=/my b.env (ignore_errors=no)
Id=kubelet.service
Requires=b.service sysinit.target
Requisite=
BindsTo=c.service
RequiredBy=d.service
TriggeredBy=a.socket
LoadState=loaded
ActiveState=active
DropInPaths=/lib/1.conf /etc/2.conf
FragmentPath=/lib/kubelet.service
UnitFileState=enabled
`))
}

func TestServiceOf(t *testing.T) {
	for want, cgroups := range map[string][]procfs.Cgroup{
		"kubelet.service": {{Path: "/system.slice/kubelet.service"}},
		"v1.service":      {{HierarchyID: 2, Controllers: []string{"cpu"}, Path: "/other.service"}, {HierarchyID: 1, Controllers: []string{"name=systemd"}, Path: "/a.slice/v1.service/sub"}},
		"":                {{Path: "/user.slice/user@0.service/app.slice/a.scope"}},
	} {
		assert.Equal(t, want, serviceOf(cgroups))
	}
}

func TestFlags(t *testing.T) {
	process := Process{Args: []string{"containerd", "--config=/first", "-c", "etc/last", "config"}, Directory: "/srv"}
	assert.Equal(t, "/srv/etc/last", process.PathFlag("", "config", "c"))
	assert.Equal(t, "/default", process.PathFlag("/default", "address", "a"))
}

func TestTheListenerIsAmongTheProcesses(t *testing.T) {
	socket := filepath.Join(t.TempDir(), "s")
	listener, err := net.Listen("unix", socket)
	require.NoError(t, err)
	defer listener.Close()
	pid, err := Proc{}.Listener(t.Context(), socket)
	require.NoError(t, err)
	require.Equal(t, os.Getpid(), pid)

	all, err := Proc{}.All()
	require.NoError(t, err)
	assert.True(t, slices.ContainsFunc(all, func(p Process) bool { return p.PID == pid && slices.Equal(p.Args, os.Args) }))
}

func TestEnvironment(t *testing.T) {
	entries, err := Proc{}.Environment(os.Getpid())
	require.NoError(t, err)
	assert.Contains(t, entries, "PATH="+os.Getenv("PATH"))
}
