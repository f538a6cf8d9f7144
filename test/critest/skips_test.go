package critest

import (
	"regexp"
	"slices"

	"github.com/criserver/criserver/test/testbed"
)

// skip names specs that may be skipped. Any other skip fails the run.
type skip struct {
	// specs is a regular expression over their full names.
	specs string
	// forced specs would fail, so they are not run. The others skip themselves.
	forced bool
	// needs is the version with which they run.
	needs string
}

// hostDependent specs run only where the kernel has the feature, so no tally counts them.
var hostDependent = []skip{{specs: `AppArmor`}, {specs: `SELinux`}}

// expectedPasses is the tally on the latest stack. An older one may fall short only by the skips that name a version.
func expectedPasses() int {
	if testbed.IsDocker() {
		return 108
	}
	return 127
}

func expectedSkips(n *testbed.Node) []skip {
	skips := append([]skip{
		// It pins the digest of a public image. The contract suite pulls by digest.
		{specs: `public image with digest should be pulled and removed`, forced: true},
		// critest leaves its benchmarks out of a validation run.
		{specs: `benchmark`},
	}, hostDependent...)
	if testbed.IsDocker() {
		skips = append(skips,
			// The server has NRI on containerd only.
			skip{specs: `\] NRI `},
			// Docker remaps users for the whole daemon or not at all.
			skip{specs: `UserNamespaces`},
		)
	}
	if testbed.IsLatest() {
		return skips
	}
	if n.DockerAPIBefore(44) {
		skips = append(skips, skip{specs: `recursive readonly mount`, needs: "Docker 25"})
	}
	if n.DockerAPIBefore(48) {
		skips = append(skips, skip{specs: `Image Volume`, needs: "Docker 28"})
	}
	if !testbed.IsDocker() {
		skips = append(skips, skip{specs: `UserNamespaces`, needs: "containerd 2.0 and runc 1.2"})
	}
	return skips
}

func findSkip(skips []skip, name string) (skip, bool) {
	i := slices.IndexFunc(skips, func(s skip) bool { return regexp.MustCompile(s.specs).MatchString(name) })
	if i < 0 {
		return skip{}, false
	}
	return skips[i], true
}
