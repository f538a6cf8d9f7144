// Package selinux tests the setting of that name on a kernel that has SELinux. It runs in the guest of
// `make test-vm SUITES=selinux`, whose policy is loaded but not enforced.
package selinux

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/test/testbed"
)

func TestMain(m *testing.M) {
	if _, err := os.Stat("/sys/fs/selinux/enforce"); err != nil || !testbed.OnHost() {
		fmt.Fprintln(os.Stderr, "these tests need SELinux, and rewrite the machine's configuration: use make test-vm SUITES=selinux")
		os.Exit(1)
	}
	testbed.Main(m)
}

// ownLevel ends the label of a container that is kept apart from other pods'.
const ownLevel = `:s0:c\d+,c\d+$`

func TestTheSettingDecidesWhetherContainersAreLabelled(t *testing.T) {
	n := testbed.Use(t)
	const dropIn = "/etc/criserver/config.d/selinux.yaml"
	t.Cleanup(func() { assert.NoError(t, os.Remove(dropIn)) })
	set := func(mode string) {
		require.NoError(t, os.WriteFile(dropIn, []byte("selinux: "+mode+"\n"), 0o600))
		n.Server.Restart()
	}
	labelIn := func(pod *testbed.Pod) string {
		label := strings.Trim(pod.RunToExit(testbed.Command("cat", "/proc/self/attr/current")).Stdout, "\x00\n")
		t.Log(label)
		require.NotEmpty(t, label)
		return label
	}

	first := n.RunPod()
	auto := labelIn(first)
	assert.Regexp(t, ownLevel, auto)

	set("on")
	on := labelIn(n.RunPod())
	assert.Regexp(t, ownLevel, on)
	assert.NotEqual(t, auto, on, "each pod has a level of its own")

	set("off")
	assert.NotRegexp(t, ownLevel, labelIn(n.RunPod()))
	assert.Equal(t, auto, labelIn(first), "a pod keeps its label")
}
