package cgroup

import (
	"errors"
	"io/fs"
	"maps"
	"slices"
	"strconv"
	"strings"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// reservations marks the hugetlb files that kernels before 5.7 lack.
const reservations = ".rsvd"

// Settings are values for a cgroup's files, by file name.
type Settings map[string]string

// SetLimit sets the byte limit of a counter, such as memory, under the name that this node's cgroup version uses.
func (s Settings) SetLimit(counter string, bytes uint64) {
	suffix := ".limit_in_bytes"
	if Unified() {
		suffix = ".max"
	}
	s[counter+suffix] = strconv.FormatUint(bytes, 10)
}

// HugePageSettings limits both the use and the reservation of each page size.
func HugePageSettings(limits []*runtimeapi.HugepageLimit) Settings {
	settings := Settings{}
	for _, limit := range limits {
		settings.SetLimit("hugetlb."+limit.GetPageSize(), limit.GetLimit())
		settings.SetLimit("hugetlb."+limit.GetPageSize()+reservations, limit.GetLimit())
	}
	return settings
}

// Apply writes the settings in the order of their names, and stops at the first that fails.
func (g Group) Apply(settings Settings) error {
	for _, file := range slices.Sorted(maps.Keys(settings)) {
		controller, _, _ := strings.Cut(file, ".")
		err := g.Write(controller, file, settings[file])
		if errors.Is(err, fs.ErrNotExist) && strings.Contains(file, reservations) {
			continue
		}
		if err != nil {
			return err
		}
	}
	return nil
}
