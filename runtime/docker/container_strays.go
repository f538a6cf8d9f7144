package docker

import (
	"context"
	"os"
	"strconv"
	"syscall"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/cgroup"
)

// killStrays kills what runs in a container that Docker says has no process. A dockerd that is
// killed during a start forgets the process, which would run on beside kubelet's replacement.
func killStrays(ctx context.Context, ref backend.Ref, id string) {
	var pids []int
	if group := loadRecord(ref).cgroupPath(id); group != "" {
		pids, _ = cgroup.At(group).Processes() // The cgroup is usually gone.
	} else if ref.ID == "" {
		// A pause container whose start was cut short: its cgroup is not on record.
		entries, _ := os.ReadDir("/proc")
		for _, entry := range entries {
			if pid, err := strconv.Atoi(entry.Name()); err == nil && inContainer(pid, id) {
				pids = append(pids, pid)
			}
		}
	}
	for _, pid := range pids {
		signalDirectly(ctx, pid, id, syscall.SIGKILL)
	}
}
