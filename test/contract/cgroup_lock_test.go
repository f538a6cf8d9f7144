package contract

import (
	"os"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/criserver/criserver/internal/host/cgroup"
	"github.com/criserver/criserver/test/testbed"
)

// TestPrimingTheCgroupLockLeavesTheServerWhereItIs moves the running server to a cgroup that no one else writes to.
func TestPrimingTheCgroupLockLeavesTheServerWhereItIs(t *testing.T) {
	for _, primed := range []bool{true, false} {
		t.Run(strconv.FormatBool(primed), func(t *testing.T) {
			n := testbed.Use(t)
			n.Server.Reconfigure("--log-level=debug", "--prime-cgroup-lock="+strconv.FormatBool(primed))
			group, pid := cgroup.At("/primer"), strconv.Itoa(n.Server.Pid())
			require.NoError(t, os.Mkdir(group.Dir("pids"), 0o755))
			t.Cleanup(func() {
				n.Server.Restart()
				cgroup.RemoveEmpty(group.Path())
			})
			require.NoError(t, group.Write("pids", "cgroup.procs", pid))
			writes, err := unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC)
			require.NoError(t, err)
			defer unix.Close(writes)
			_, err = unix.InotifyAddWatch(writes, group.Dir("pids")+"/cgroup.procs", unix.IN_MODIFY)
			require.NoError(t, err)
			before, err := os.ReadFile("/proc/" + pid + "/cgroup")
			require.NoError(t, err)

			n.RunPod().Start()
			after, err := os.ReadFile("/proc/" + pid + "/cgroup")
			require.NoError(t, err)
			assert.Equal(t, string(before), string(after))
			_, err = unix.Read(writes, make([]byte, 4096))
			assert.Equal(t, primed && cgroup.PrimingHelps(), err == nil, "whether the server wrote to its cgroup.procs")
			assert.NotContains(t, n.Server.Log(), "Could not prime")
		})
	}
}
