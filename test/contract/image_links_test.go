package contract

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

// A linkCase has paths of its own, so that one container can try them all.
type linkCase struct {
	links   map[string]string
	dirs    []string
	volumes []string
	// mounts pairs each of the pod's mounts with the directory in it that is written to, if not its top.
	mounts [][2]string
	// scratch are directories that must be writable on a read-only root, and hold the image's file "seed".
	scratch []string
}

var linkCases = map[string]linkCase{
	"link on the mount's side": {
		links: map[string]string{"/opt/app": "/opt/app-7"}, dirs: []string{"/opt/app-7/data"},
		volumes: []string{"/opt/app-7/data"}, mounts: [][2]string{{"/opt/app/data"}},
	},
	"relative link on the VOLUME's side": {
		links: map[string]string{"/b/deep/er/data": "../../real"}, dirs: []string{"/b/real"},
		volumes: []string{"/b/deep/er/data"}, mounts: [][2]string{{"/b/real"}},
	},
	"chains on both sides": {
		links: map[string]string{"/c1": "c/one", "/c/one": "two", "/c/two": "/../c/real", "/c/x/y": "/c/two"}, dirs: []string{"/c/real"},
		volumes: []string{"/c/x/y/"}, mounts: [][2]string{{"/c1"}},
	},
	"one spelling on both sides": {
		links: map[string]string{"/p/app": "app-7"}, dirs: []string{"/p/app-7/data"},
		volumes: []string{"/p/app/data"}, mounts: [][2]string{{"/p/app/data"}},
	},
	"link to a missing directory": {
		links:   map[string]string{"/d": "/d-missing/data"},
		volumes: []string{"/d-missing/data"}, mounts: [][2]string{{"/d"}},
	},
	"VOLUME that is a link to a missing directory": {
		links:   map[string]string{"/e/long/way": "/e-missing"},
		volumes: []string{"/e/long/way"}, mounts: [][2]string{{"/e-missing"}},
	},
	"untidy VOLUMEs, several to one place": {
		links: map[string]string{"/f/link": "real", "/f/other/link": "../real"}, dirs: []string{"/f/real"},
		volumes: []string{"/f/gone/../real//", "/f/other/link/.", "f/link"}, mounts: [][2]string{{"/f/link/"}},
	},
	"mount below a VOLUME": {
		links:   map[string]string{"/g": "/g-real/app/data/logs"},
		volumes: []string{"/g-real/app/data"}, mounts: [][2]string{{"/g"}}, scratch: []string{"/g-real/app/data"},
	},
	"mount below a VOLUME with a long spelling": {
		links:   map[string]string{"/h/a/b/c": "/h-real"},
		volumes: []string{"/h/a/b/c"}, mounts: [][2]string{{"/h-real/logs"}}, scratch: []string{"/h-real"},
	},
	"mount below one that replaces a VOLUME": {
		links: map[string]string{"/i/a/b/c": "/i-real"}, dirs: []string{"/i-real"},
		volumes: []string{"/i/a/b/c"}, mounts: [][2]string{{"/i-real/logs"}, {"/i-real"}},
	},
	"mount above one that replaces a VOLUME": {
		links: map[string]string{"/j": "/j-real/app/data"}, dirs: []string{"/j-real/app/data"},
		volumes: []string{"/j"}, mounts: [][2]string{{"/j-real/app/data"}, {"/j-real/app"}},
	},
	"VOLUME below a VOLUME": {
		links:   map[string]string{"/k": "/k-real/app/data"},
		volumes: []string{"/k", "/k-real/app"}, scratch: []string{"/k-real/app", "/k-real/app/data"},
	},
	"VOLUMEs that lead into a mount": {
		links: map[string]string{"/l/lib/db": "/l-disk/pv/db", "/l1": "/l-disk/pv/one"}, dirs: []string{"/l-disk/pv/db"},
		volumes: []string{"/l/lib/db", "/l1"}, mounts: [][2]string{{"/l-disk/pv", "db"}, {"/l-disk/pv", "one"}},
	},
	"VOLUME that is spelled inside a mount": {
		volumes: []string{"/m/data"}, mounts: [][2]string{{"/m"}}, scratch: []string{"/m/data"},
	},
	"two mounts": {
		links: map[string]string{"/n/var/run": "/n-run"}, dirs: []string{"/n-run"},
		mounts: [][2]string{{"/n-run/app"}, {"/n/var/run"}},
	},
	"link that a mount covers": {
		links: map[string]string{"/o/run": "/o-run", "/o1": "/o/run/one"}, dirs: []string{"/o-run"},
		mounts: [][2]string{{"/o/run/app"}, {"/o1"}, {"/o"}, {"/o-run"}},
	},
}

func TestImageLinksDoNotHideMounts(t *testing.T) {
	n := useInParallel(t)
	spec := testbed.ImageSpec{Files: map[string]testbed.File{}, Config: testbed.ImageConfig{Volumes: map[string]struct{}{}, User: "33"}}
	var mounts []*runtimeapi.Mount
	sources, script := map[string]string{}, ""
	for _, c := range linkCases {
		for link, target := range c.links {
			spec.Files[link] = testbed.File{Symlink: target}
		}
		for _, dir := range c.dirs {
			spec.Files[dir] = testbed.File{Dir: true, Mode: 0o777}
		}
		for _, volume := range c.volumes {
			spec.Config.Volumes[volume] = struct{}{}
		}
		for _, dir := range c.scratch {
			spec.Files[dir], spec.Files[dir+"/seed"] = testbed.File{Dir: true, UID: 33}, testbed.File{}
			script += fmt.Sprintf("cp %s/seed %[1]s/copy\n", dir)
		}
		for _, mount := range c.mounts {
			if sources[mount[0]] == "" {
				sources[mount[0]] = t.TempDir()
				require.NoError(t, os.Chmod(sources[mount[0]], 0o777))
				mounts = append(mounts, &runtimeapi.Mount{HostPath: sources[mount[0]], ContainerPath: mount[0]})
			}
			script += fmt.Sprintf("touch %s/%s/written\n", mount[0], mount[1])
		}
	}
	image, _ := imagePush(n, spec)
	pod := n.RunPod()
	// The second container is laid out from the cache, and finds the directories that the first left.
	for range 2 {
		c := pod.Start(testbed.Image(image.Ref), withMounts(mounts...), withSecurity(&containerSecurity{ReadonlyRootfs: true}))
		assert.Equal(t, testbed.Result{}, c.Exec("sh", "-c", script))
		for name, test := range linkCases {
			for _, mount := range test.mounts {
				assert.NoError(t, os.Remove(filepath.Join(sources[mount[0]], mount[1], "written")), "%s: %s", name, mount[0])
			}
		}
		for i, reported := range c.Status().GetMounts() {
			assertSameMessage(t, mounts[i], reported)
		}
		c.Remove()
	}
}

func TestImageLinksThatCannotBeFollowed(t *testing.T) {
	n := useInParallel(t)
	image, _ := imagePush(n, testbed.ImageSpec{
		Files:  map[string]testbed.File{"/loop": {Symlink: "loop"}, "/data": {Symlink: "/disk/pv/data"}, "/disk/pv/data": {Dir: true}},
		Config: testbed.ImageConfig{Volumes: map[string]struct{}{"/data": {}}},
	})
	pod := n.RunPod()
	for _, path := range []string{"/loop/below", "/" + strings.Repeat("x", 300)} {
		_, err := pod.TryStart(testbed.Image(image.Ref), testbed.Mount(t.TempDir(), path))
		require.Error(t, err, path)
	}

	// A link in the pod's volume means a path in the container, never one on the node.
	source, outside := t.TempDir(), directoryWith(t, map[string]string{"file": "the node's"})
	require.NoError(t, os.Symlink(outside, source+"/data"))
	assert.NotZero(t, pod.RunToExit(testbed.Image(image.Ref), testbed.Mount(source, "/disk/pv"), testbed.Command("cat", "/data/file")).ExitCode)

	readOnly := &runtimeapi.Mount{HostPath: directoryWith(t, map[string]string{"file": "the pod's"}), ContainerPath: "/disk/pv", Readonly: true}
	assert.Equal(t, "the pod's", pod.RunToExit(testbed.Image(image.Ref), withMounts(readOnly), testbed.Command("cat", "/disk/pv/file")).Stdout)
	assert.NoDirExists(t, readOnly.GetHostPath()+"/data")
}
