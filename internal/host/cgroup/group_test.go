package cgroup

import (
	"io/fs"
	"os"
	"strings"
	"testing"

	"github.com/moby/sys/mountinfo"
	"github.com/prometheus/procfs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var hybridMounts = []*mountinfo.Info{
	{FSType: "cgroup", Root: "/", Mountpoint: "/sys/fs/cgroup/cpu,cpuacct", VFSOptions: "rw,cpu,cpuacct"},
	{FSType: "cgroup", Root: "/outer", Mountpoint: "/sys/fs/cgroup/memory", VFSOptions: "rw,memory"},
	{FSType: "cgroup", Root: "/", Mountpoint: "/var/lib/other/pids", VFSOptions: "rw,pids"},
	{FSType: "cgroup2", Root: "/", Mountpoint: "/sys/fs/cgroup/unified"},
}

// membership returns the group of a process whose /proc/PID/cgroup holds text.
func membership(t *testing.T, l layout, text, id string) Group {
	dir := t.TempDir()
	require.NoError(t, os.Mkdir(dir+"/1", 0o700))
	require.NoError(t, os.WriteFile(dir+"/1/cgroup", []byte(text), 0o600))
	proc, err := procfs.NewFS(dir)
	require.NoError(t, err)
	process, err := proc.Proc(1)
	require.NoError(t, err)
	memberships, _ := process.Cgroups() // The fuzzer's text may be malformed.
	return l.containerGroup(memberships, id)
}

func TestMembershipV1(t *testing.T) {
	group := membership(t, layoutOf(hybridMounts, false),
		"4:memory:/outer/pod/abc\n3:cpu,cpuacct:/pod/abc\n2:pids:/pod/abc\n1:name=systemd:/pod/abc\n0::/pod/abc\n", "abc")
	assert.Equal(t, "/pod/abc", group.Path())
	assert.Equal(t, "/sys/fs/cgroup/memory/pod/abc", group.Dir("memory"))
	assert.Equal(t, "/sys/fs/cgroup/cpu,cpuacct/pod/abc", group.Dir("cpuacct"))
	assert.Empty(t, group.Dir("pids"))
}

func TestMembershipV2(t *testing.T) {
	unified := layoutOf([]*mountinfo.Info{{FSType: "cgroup2", Root: "/", Mountpoint: "/sys/fs/cgroup"}}, true)
	for line, want := range map[string]string{
		"0::/a.slice/cri-abc.scope\n":            "/sys/fs/cgroup/a.slice/cri-abc.scope",
		"0::/a.slice/cri-abc.scope/init.scope\n": "/sys/fs/cgroup/a.slice/cri-abc.scope",
		"0::/a.slice:cri:abc\n":                  "/sys/fs/cgroup/a.slice:cri:abc",
		"0::/user.slice/another-process\n":       "",
		"0::/../outside/abc\n":                   "",
	} {
		assert.Equal(t, want, membership(t, unified, line, "abc").Dir("memory"), line)
	}
}

func TestOwnProcess(t *testing.T) {
	group, err := OfProcess(os.Getpid(), "")
	require.NoError(t, err)
	used, err := group.CPUUsage()
	require.NoError(t, err)
	assert.Positive(t, used)

	_, err = OfProcess(os.Getpid(), strings.Repeat("f", 64))
	require.ErrorIs(t, err, fs.ErrNotExist)
}

func TestExpandSlice(t *testing.T) {
	for slice, want := range map[string]string{"-.slice": "/", "a.slice": "/a.slice", "a-b_c-d.slice": "/a.slice/a-b_c.slice/a-b_c-d.slice"} {
		got, err := ExpandSlice(slice)
		require.NoError(t, err)
		assert.Equal(t, want, got)
	}
	for _, slice := range []string{"", ".slice", "a", "a--b.slice", "-a.slice", "a-.slice", "../a.slice"} {
		_, err := ExpandSlice(slice)
		require.Error(t, err, slice)
	}
}

func TestWrite(t *testing.T) {
	group := groupOf(t, true, map[string]string{"memory.max": "max\n"})
	require.NoError(t, group.Write("memory", "memory.max", "1"))
	assert.EqualValues(t, 1, group.limit("memory", "memory.max"))
	require.ErrorIs(t, group.Write("memory", "memory.absent", "1"), fs.ErrNotExist)
	require.ErrorIs(t, group.Write("memory", "../memory.max", "1"), fs.ErrInvalid)
	require.ErrorIs(t, Group{}.Write("memory", "memory.max", "1"), fs.ErrNotExist)
}

func FuzzMembership(f *testing.F) {
	f.Add("4:memory:/outer/pod/abc/x\n3:cpu,cpuacct:/../abc\n0::/\n", "abc")
	hybrid := layoutOf(hybridMounts, false)
	f.Fuzz(func(t *testing.T, text, id string) {
		for controller, dir := range membership(t, hybrid, text, id).dirs {
			require.True(t, strings.HasPrefix(dir+"/", hybrid[controller].point+"/"), dir)
		}
	})
}
