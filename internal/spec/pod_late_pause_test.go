package spec

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/criserver/criserver/internal/backend"
)

func TestCgroupAbove(t *testing.T) {
	for _, test := range []struct{ driver, cgroup, want string }{
		{backend.Cgroupfs, "/kubepods/burstable/pod1-2", "/kubepods/burstable"},
		{backend.Cgroupfs, "/kubepods/pod1-2", "/kubepods"},
		{backend.Cgroupfs, "/pod", ""},
		{backend.Cgroupfs, "", ""},
		{backend.Systemd, "kubepods-burstable-pod1_2.slice", "kubepods-burstable.slice"},
		{backend.Systemd, "kubepods-pod1_2.slice", "kubepods.slice"},
		{backend.Systemd, "pod.slice", ""},
		{backend.Systemd, "-.slice", ""},
		{backend.Systemd, "", ""},
	} {
		assert.Equal(t, test.want, cgroupAbove(test.driver, test.cgroup), "%s %q", test.driver, test.cgroup)
	}
}
