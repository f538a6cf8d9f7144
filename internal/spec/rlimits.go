package spec

import (
	"os"
	"slices"
	"strconv"
	"strings"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/criserver/criserver/internal/errclass"
)

const openFiles = "RLIMIT_NOFILE"

var rlimitResources = map[string]int{
	"RLIMIT_AS": unix.RLIMIT_AS, "RLIMIT_CORE": unix.RLIMIT_CORE, "RLIMIT_CPU": unix.RLIMIT_CPU, "RLIMIT_DATA": unix.RLIMIT_DATA,
	"RLIMIT_FSIZE": unix.RLIMIT_FSIZE, "RLIMIT_LOCKS": unix.RLIMIT_LOCKS, "RLIMIT_MEMLOCK": unix.RLIMIT_MEMLOCK,
	"RLIMIT_MSGQUEUE": unix.RLIMIT_MSGQUEUE, "RLIMIT_NICE": unix.RLIMIT_NICE, openFiles: unix.RLIMIT_NOFILE,
	"RLIMIT_NPROC": unix.RLIMIT_NPROC, "RLIMIT_RSS": unix.RLIMIT_RSS, "RLIMIT_RTPRIO": unix.RLIMIT_RTPRIO,
	"RLIMIT_RTTIME": unix.RLIMIT_RTTIME, "RLIMIT_SIGPENDING": unix.RLIMIT_SIGPENDING, "RLIMIT_STACK": unix.RLIMIT_STACK,
}

// RlimitCeilings are the highest resource limits that this node can grant.
type RlimitCeilings struct {
	// OpenFiles is fs.nr_open, or zero if that is not known.
	OpenFiles uint64
	// Hard holds our own hard limits, by type, where we lack CAP_SYS_RESOURCE. That means a node which is
	// itself a container, so the daemon lacks it too, and can raise none.
	Hard map[string]uint64
}

// ProbeRlimitCeilings looks at this node.
func ProbeRlimitCeilings() RlimitCeilings {
	ceilings := RlimitCeilings{Hard: map[string]uint64{}}
	text, _ := os.ReadFile("/proc/sys/fs/nr_open")
	ceilings.OpenFiles, _ = strconv.ParseUint(strings.TrimSpace(string(text)), 10, 64)
	if mayRaiseLimits() {
		return ceilings
	}
	for name, resource := range rlimitResources {
		var own unix.Rlimit
		if unix.Getrlimit(resource, &own) == nil {
			ceilings.Hard[name] = own.Max
		}
	}
	return ceilings
}

func mayRaiseLimits() bool {
	held, err := unix.PrctlRetInt(unix.PR_CAPBSET_READ, unix.CAP_SYS_RESOURCE, 0, 0, 0)
	return err == nil && held != 0
}

// Fit returns the limits to apply, or refuses one by name. The OCI runtime would only give its number.
func (c RlimitCeilings) Fit(asked []specs.POSIXRlimit) ([]specs.POSIXRlimit, error) {
	fitted := slices.Clone(asked)
	for i := range fitted {
		limit := &fitted[i]
		name := strings.ToLower(strings.TrimPrefix(limit.Type, "RLIMIT_"))
		if limit.Type == openFiles && c.OpenFiles > 0 {
			// The kernel has no unlimited here. Like systemd, we take that to mean the most that it allows.
			for _, value := range []*uint64{&limit.Soft, &limit.Hard} {
				if *value == unix.RLIM_INFINITY {
					*value = c.OpenFiles
				}
			}
			if most := max(limit.Soft, limit.Hard); most > c.OpenFiles {
				return nil, errclass.WrongState.Errorf("default-ulimits: %s=%d is above this node's fs.nr_open, %d (lower the limit, or raise that sysctl)", name, most, c.OpenFiles)
			}
		}
		if hard, bounded := c.Hard[limit.Type]; bounded && limit.Hard > hard {
			return nil, errclass.WrongState.Errorf("default-ulimits: %s cannot be above %d, the present hard limit, because this node lacks CAP_SYS_RESOURCE (lower the limit, or raise the node's)", name, hard)
		}
	}
	return fitted, nil
}
