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
	return c.FitFrom("default-ulimits", asked)
}

// FitFrom is Fit for the limits of any setting, which its errors name.
func (c RlimitCeilings) FitFrom(setting string, asked []specs.POSIXRlimit) ([]specs.POSIXRlimit, error) {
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
				return nil, errclass.WrongState.Errorf("%s: %s=%d is above this node's fs.nr_open, %d (lower the limit, or raise that sysctl)", setting, name, most, c.OpenFiles)
			}
		}
		if hard, bounded := c.Hard[limit.Type]; bounded && limit.Hard > hard {
			return nil, errclass.WrongState.Errorf("%s: %s cannot be above %d, the present hard limit, because this node lacks CAP_SYS_RESOURCE (lower the limit, or raise the node's)", setting, name, hard)
		}
	}
	return fitted, nil
}

// rlimitsOf returns the limits of a handler's base spec, which may be nil, and the node's others.
func rlimitsOf(defaults []specs.POSIXRlimit, base *specs.Spec) ([]specs.POSIXRlimit, error) {
	var own []specs.POSIXRlimit
	if base != nil && base.Process != nil {
		own = base.Process.Rlimits
	}
	if len(defaults)+len(own) == 0 {
		return nil, nil
	}
	// The probe is made each time, because fs.nr_open may have been raised.
	ceilings := ProbeRlimitCeilings()
	own, err := ceilings.FitFrom("base-runtime-spec", own)
	if err != nil {
		return nil, err
	}
	others, err := ceilings.Fit(slices.DeleteFunc(slices.Clone(defaults), func(limit specs.POSIXRlimit) bool {
		return slices.ContainsFunc(own, func(other specs.POSIXRlimit) bool { return other.Type == limit.Type })
	}))
	return append(own, others...), err
}
