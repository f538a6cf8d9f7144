package config

import (
	"fmt"
	"strings"

	"github.com/docker/go-units"
	specs "github.com/opencontainers/runtime-spec/specs-go"
)

// parseUlimit takes Docker's and CRI-O's form, with "unlimited" as another spelling of -1.
func parseUlimit(given string) (string, error) {
	limit, err := units.ParseUlimit(strings.NewReplacer("unlimited", "-1", " ", "", "rlimit_", "").Replace(strings.ToLower(given)))
	if err != nil {
		return "", fmt.Errorf("%q is not a limit such as nofile=4096:8192 or memlock=unlimited: %w", given, err)
	}
	if limit.Soft < -1 || limit.Hard < -1 {
		return "", fmt.Errorf("%q has a negative limit (only -1, for unlimited, may be)", given)
	}
	return limit.String(), nil
}

func ulimitName(limit string) string {
	name, _, _ := strings.Cut(limit, "=")
	return name
}

// Rlimits returns DefaultUlimits in the OCI spec's form, where unlimited is the largest number.
func (c *Config) Rlimits() []specs.POSIXRlimit {
	var rlimits []specs.POSIXRlimit
	for _, text := range c.DefaultUlimits {
		if limit, err := units.ParseUlimit(text); err == nil {
			rlimits = append(rlimits, specs.POSIXRlimit{Type: "RLIMIT_" + strings.ToUpper(limit.Name), Soft: uint64(limit.Soft), Hard: uint64(limit.Hard)})
		}
	}
	return rlimits
}
