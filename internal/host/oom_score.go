package host

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"

	"github.com/criserver/criserver/internal/host/cgroup"
)

// SetOOMScore changes the score of every process in a running container. No daemon's update does.
func SetOOMScore(containerID string, pid int, score int64) error {
	group, err := cgroup.OfProcess(pid, containerID)
	if err != nil {
		return fmt.Errorf("oom_score_adj: %w", err)
	}
	members, err := os.ReadFile(filepath.Join(group.Dir("memory"), "cgroup.procs"))
	if err != nil {
		return fmt.Errorf("oom_score_adj: %w", err)
	}
	for member := range strings.FieldsSeq(string(members)) {
		err := os.WriteFile(filepath.Join("/proc", member, "oom_score_adj"), strconv.AppendInt(nil, score, 10), 0)
		if err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, syscall.ESRCH) {
			return err
		}
	}
	return nil
}
