package contract

import (
	"archive/tar"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/test/testbed"
)

// pullEscapes are images, as layers of entries, that name the directory outside, which holds file and dir/file.
func pullEscapes(outside string) map[string][][]testbed.Entry {
	climb := strings.Repeat("../", 20) + outside[1:]
	marked := func(file testbed.File, name string) testbed.Entry {
		file.Mode, file.UID, file.GID = 0o707, 1234, 1234
		entry := file.At(name)
		entry.ModTime, entry.Format, entry.PAXRecords = pullNewestTime, tar.FormatPAX, map[string]string{"SCHILY.xattr.user.mark": "from the layer"}
		return entry
	}
	file := func(name string) testbed.Entry { return marked(testbed.File{Content: "from the layer"}, name) }
	dir := func(name string) testbed.Entry { return marked(testbed.File{Dir: true}, name) }
	linkTo := func(target string) testbed.Entry { return marked(testbed.File{Symlink: target}, "link") }
	whiteout := func(name string) testbed.Entry { return testbed.File{UID: 1234}.At(name) }
	hardLink := func(name, target string) testbed.Entry {
		entry := marked(testbed.File{HardLink: target}, name)
		entry.Linkname = target
		return entry
	}

	images := map[string][][]testbed.Entry{}
	// Each is an image of its own, because the first entry that is refused ends an unpack.
	for what, entries := range map[string]func(root string) []testbed.Entry{
		"files": func(root string) []testbed.Entry {
			return []testbed.Entry{file(root + "/file"), file(root + "/new/file"), dir(root + "/dir")}
		},
		"hard link": func(root string) []testbed.Entry { return []testbed.Entry{hardLink("second", root+"/file")} },
		"whiteouts": func(root string) []testbed.Entry {
			return []testbed.Entry{whiteout(root + "/.wh.file"), whiteout(root + "/.wh.absent"), whiteout(root + "/dir/.wh..wh..opq")}
		},
		"whiteout of ..": func(root string) []testbed.Entry { return []testbed.Entry{whiteout(root + "/dir/.wh...")} },
	} {
		images[what+" by a path with .."] = [][]testbed.Entry{entries(climb)}
		// The first layer of an image has no overlay, and is unpacked in another way.
		images[what+" by an absolute path"] = [][]testbed.Entry{{file("base")}, entries(outside)}
		images[what+" through an absolute link"] = [][]testbed.Entry{append([]testbed.Entry{linkTo(outside)}, entries("link")...)}
		images[what+" through a link with .."] = [][]testbed.Entry{{file("base")}, append([]testbed.Entry{linkTo(climb)}, entries("link")...)}
		images[what+" through a lower layer's link"] = [][]testbed.Entry{{linkTo(outside)}, entries("link")}
		images[what+" through a directory that became a link"] = [][]testbed.Entry{
			{file("base")}, append([]testbed.Entry{dir("link"), file("link/file"), dir("link/dir"), linkTo(outside)}, entries("link")...),
		}
	}
	images["a file over a link"] = [][]testbed.Entry{{linkTo(outside + "/file"), file("link")}}
	images["a directory over a link"] = [][]testbed.Entry{{linkTo(outside + "/dir"), dir("link"), file("link/file")}}
	images["a hard link to a link"] = [][]testbed.Entry{{linkTo(outside + "/file"), hardLink("second", "link")}}
	images["an implicit directory that became a link"] = [][]testbed.Entry{
		{dir("link"), dir("link/dir")}, {file("link/dir/file"), linkTo(outside)},
	}
	return images
}

func TestPullChangesNothingOutsideTheSnapshot(t *testing.T) {
	testbed.OnlyOn(t, testbed.Containerd, "Docker unpacks its images itself")
	n := testbed.Use(t)
	server, _ := pullOwnServer(t, n)
	// A hard link works only within the snapshots' filesystem.
	parent, err := os.MkdirTemp("/var/lib", "pull-outside-")
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, os.RemoveAll(parent)) })
	outside := filepath.Join(parent, "outside")
	require.NoError(t, os.MkdirAll(outside+"/dir", 0o755))
	for _, name := range []string{"/file", "/dir/file"} {
		require.NoError(t, os.WriteFile(outside+name, []byte("the node's"), 0o600))
	}
	before, never := pullReadTree(t, parent), time.Now().AddDate(1, 0, 0)

	unpacked, images := 0, pullEscapes(outside)
	for name, entries := range images {
		var layers []testbed.Layer
		for _, layer := range entries {
			layers = append(layers, n.Registry.Layer(testbed.Gzip, layer...))
		}
		if _, err := imagePull(t, server.Client, n.Registry.PushLayers(pullName(), layers...).Ref, nil); err == nil {
			unpacked++
		} else {
			assert.Regexp(t, "extract|unpack", err.Error(), name)
		}
		require.Empty(t, before.differences(pullReadTree(t, parent), never), name)
	}
	assert.Greater(t, unpacked, len(images)/3, "many of these merely land inside the image")
}
