// Package e2e runs the NodeConformance specs of Kubernetes' end-to-end suite, unmodified, against the server.
//
// FOCUS=regexp runs only those of them that match, and checks no tally.
package e2e

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/criserver/criserver/test/controlplane"
	"github.com/criserver/criserver/test/ginkgo"
	"github.com/criserver/criserver/test/testbed"
)

const (
	// selection is a filter on Ginkgo's labels, and selected is how many specs it leaves.
	selection = "NodeConformance && !Slow && !Serial"
	selected  = 164
	// dummyLinkSpec shows that a container is privileged by making a link of the type "dummy".
	dummyLinkSpec = "should enable privileged commands"
)

func TestMain(m *testing.M) { testbed.Main(m, testbed.Needs("kubernetes", "e2e")) }

func TestNodeConformance(t *testing.T) {
	focus, err := regexp.Compile(os.Getenv("FOCUS"))
	require.NoError(t, err, "FOCUS")
	n := testbed.Use(t)
	pushImages(t, n.Registry)
	shieldTmp(t)
	plane := controlplane.Start(t, "--allow-privileged")
	plane.StartControllers(t)
	plane.StartKubelet(t, "")

	suite := ginkgo.Suite{
		Program: "e2e.test",
		Flags:   []string{"--provider=skeleton", "--container-runtime-endpoint=unix://" + n.Socket},
		// Most specs only wait, some of them for minutes.
		GinkgoFlags: []string{"--label-filter=" + selection, "--procs=8", "--silence-skips"},
		Focus:       focus.String(),
	}
	dummyLinks := hasDummyLinks(t)
	if !dummyLinks {
		suite.GinkgoFlags = append(suite.GinkgoFlags, "--skip="+regexp.QuoteMeta(dummyLinkSpec))
	}

	var passed, notRun int
	for _, spec := range suite.Run(t) {
		switch {
		case spec.State == "passed":
			if spec.LeafNodeType == "It" {
				passed++
			}
		case !dummyLinks && strings.Contains(spec.Name(), dummyLinkSpec) && focus.MatchString(spec.Name()):
			notRun++
			t.Logf("not run, because this kernel has no links of the type dummy: %s", spec.Name())
		case spec.State == "skipped" && spec.Failure.Message == "": // not selected
		default:
			t.Errorf("%s: %s\n%s", spec.State, spec.Name(), spec.Reason())
		}
	}
	t.Logf("NodeConformance on %s, %s stack: %d passed, %d not run", testbed.Backend(), testbed.Stack(), passed, notRun)
	if suite.Focus != "" {
		assert.Positive(t, passed, "FOCUS must select a spec that passes")
		return
	}
	assert.Equal(t, selected-notRun, passed, "specs passed")
}

func hasDummyLinks(t *testing.T) bool {
	link := &netlink.Dummy{LinkAttrs: netlink.LinkAttrs{Name: "probe0"}}
	err := netlink.LinkAdd(link)
	if errors.Is(err, unix.EOPNOTSUPP) {
		return false
	}
	require.NoError(t, err)
	require.NoError(t, netlink.LinkDel(link))
	return true
}

// shieldTmp keeps what the HostPath specs write to /tmp off the host, whose /tmp the node shares.
// It is an overlay because the checkout or the tools may be there.
func shieldTmp(t *testing.T) {
	upper := t.TempDir()
	// One of those specs checks the mode.
	require.NoError(t, unix.Chmod(upper, 0o1777))
	require.NoError(t, unix.Mount("overlay", "/tmp", "overlay", 0, fmt.Sprintf("lowerdir=/tmp,upperdir=%s,workdir=%s", upper, t.TempDir())))
	t.Cleanup(func() { assert.NoError(t, unix.Unmount("/tmp", unix.MNT_DETACH)) })
}
