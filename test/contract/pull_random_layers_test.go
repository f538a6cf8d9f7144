package contract

import (
	"archive/tar"
	"fmt"
	"maps"
	"math/rand/v2"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/criserver/criserver/test/testbed"
)

// pullNewestTime is after every time that a random layer sets.
var pullNewestTime = time.Date(2020, 1, 1, 0, 0, 0, 0, time.UTC)

// pullFeatures must each be in some image that unpacks, or the comparison would say nothing of it.
var pullFeatures = []string{
	"whiteout", "opaque directory", "hard link", "absolute link", "link with ..", "dangling link", "path through a link",
	"path through a lower layer's link", "device", "FIFO", "xattr", "set-uid", "long name", "path twice in a layer",
	"file over a directory", "directory over a file", "implicit directory of a lower layer", "repeated layer", "empty layer",
	string(testbed.Gzip), string(testbed.Zstd), string(testbed.PlainTar),
}

var pullLongName = strings.Repeat("long", 60)

var pullXattrs = [][2]string{
	{"user.one", "1"}, {"user.one", "another"}, {"user.binary", "\x00\xff\n"},
	// An archive must not be able to set this one.
	{"trusted.overlay.opaque", "y"},
	// cap_net_raw+ep, which a change of owner clears.
	{"security.capability", "\x01\x00\x00\x02\x00\x20" + strings.Repeat("\x00", 14)},
}

// pullDefaultACL is u::rwx,u:33:r-x,g::r-x,m::r-x,o::---. What is made in a directory inherits it.
const pullDefaultACL = "\x02\x00\x00\x00" + "\x01\x00\x07\x00\xff\xff\xff\xff" + "\x02\x00\x05\x00\x21\x00\x00\x00" +
	"\x04\x00\x05\x00\xff\xff\xff\xff" + "\x10\x00\x05\x00\xff\xff\xff\xff" + "\x20\x00\x00\x00\xff\xff\xff\xff"

// pullGenerator makes the layers of one image from few names, so that they meet often. It keeps a rough
// picture of the tree, only to steer away from most of what cannot be unpacked.
type pullGenerator struct {
	*rand.Rand
	// lower and upper hold the entries of the earlier layers and of this one, by the path at which they land.
	lower, upper map[string]tar.Header
	// files has each path at which an earlier layer has anything but a directory.
	files   map[string]bool
	entries []testbed.Entry
	// tidy is set for a layer such as builders make, in which every directory has an entry and no path has a link in it.
	tidy     bool
	features map[string]bool
	listing  strings.Builder
}

// pullWhiteout marks a whiteout in the generator's picture.
const pullWhiteout = 'w'

func pullOneOf[T any](g *pullGenerator, choices ...T) T { return choices[g.IntN(len(choices))] }

func (g *pullGenerator) chance(percent int) bool { return g.IntN(100) < percent }

func (g *pullGenerator) note(feature string, present bool) {
	if present {
		g.features[feature] = true
	}
}

func pullRandomLayers(registry *testbed.Registry, seed uint64) (layers []testbed.Layer, features map[string]bool, listing string) {
	g := &pullGenerator{Rand: rand.New(rand.NewPCG(seed, 0)), lower: map[string]tar.Header{}, files: map[string]bool{}, features: map[string]bool{}}
	for i := range 1 + g.IntN(6) {
		compression := pullOneOf(g, testbed.Gzip, testbed.Zstd, testbed.PlainTar)
		switch {
		case i > 0 && g.chance(12):
			again := g.IntN(i)
			g.note("repeated layer", true)
			fmt.Fprintf(&g.listing, "layer %d is layer %d again\n", i, again)
			layers = append(layers, layers[again])
		case g.chance(8):
			g.note("empty layer", true)
			fmt.Fprintf(&g.listing, "layer %d (%s) is empty\n", i, compression)
			layers = append(layers, registry.Layer(compression))
		default:
			g.note(string(compression), true)
			fmt.Fprintf(&g.listing, "layer %d (%s):\n", i, compression)
			layers = append(layers, registry.Layer(compression, g.layer()...))
		}
	}
	return layers, g.features, g.listing.String()
}

func (g *pullGenerator) layer() []testbed.Entry {
	g.upper, g.entries, g.tidy = map[string]tar.Header{}, nil, g.chance(40)
	if g.chance(20) {
		g.write("./", g.entry(tar.TypeDir))
	}
	for range 1 + g.IntN(30) {
		g.add(g.path(), pullOneOf[byte](g, tar.TypeReg, tar.TypeReg, tar.TypeReg, tar.TypeDir, tar.TypeDir, tar.TypeDir, tar.TypeDir,
			tar.TypeSymlink, tar.TypeSymlink, tar.TypeLink, tar.TypeLink, tar.TypeChar, tar.TypeBlock, tar.TypeFifo, pullWhiteout, pullWhiteout))
	}
	for name, header := range g.upper {
		if header.Typeflag != tar.TypeDir {
			g.files[name] = true
			pullForgetBelow(g.lower, name)
		}
	}
	maps.Copy(g.lower, g.upper)
	return g.entries
}

func pullForgetBelow(picture map[string]tar.Header, dir string) {
	maps.DeleteFunc(picture, func(name string, _ tar.Header) bool { return strings.HasPrefix(name, dir+"/") })
}

// path is a new path, one that the image has, or one below that.
func (g *pullGenerator) path() string {
	parts := []string{}
	if known := slices.Sorted(maps.Keys(pullOneOf(g, g.lower, g.upper))); len(known) > 0 && g.chance(70) {
		parts = append(parts, pullOneOf(g, known...))
		if g.chance(35) || strings.Count(parts[0], "/") > 3 {
			return parts[0]
		}
	}
	for range 1 + g.IntN(2) {
		parts = append(parts, pullOneOf(g, "a", "a", "a", "b", "b", "b", "c", "c", "d", "é e", pullLongName))
	}
	return path.Join(parts...)
}

// resolve follows the links of this layer in a directory's path. It fails at any other file, and at a loop.
func (g *pullGenerator) resolve(dir string, hops int) (resolved string, ok bool) {
	if dir == "." {
		return dir, true
	}
	parent, ok := g.resolve(path.Dir(dir), hops)
	resolved = path.Join(parent, path.Base(dir))
	header, exists := g.upper[resolved]
	if !ok || !exists || header.Typeflag == tar.TypeDir {
		return resolved, ok
	}
	if header.Typeflag != tar.TypeSymlink || hops == 0 {
		return resolved, false
	}
	if path.IsAbs(header.Linkname) {
		parent = "."
	}
	return g.resolve(path.Join(".", path.Join("/", parent, header.Linkname)), hops-1)
}

func (g *pullGenerator) add(name string, kind byte) {
	dir, ok := g.resolve(path.Dir(name), 4)
	landing := path.Join(dir, path.Base(name))
	earlier, twice := g.upper[landing]
	entry := g.entry(kind)
	switch kind {
	case tar.TypeLink:
		entry.Linkname = g.linkable(landing)
		ok = ok && entry.Linkname != ""
	case pullWhiteout:
		ok = ok && !twice
	}
	// The times of directories are set last, which fails for one that has gone.
	unsettles := earlier.Typeflag == tar.TypeSymlink && g.chance(80) || earlier.Typeflag == tar.TypeDir && kind == tar.TypeSymlink
	ok = ok && !unsettles && (kind == tar.TypeDir || !g.hasDirectoryBelow(landing))
	if g.tidy && (twice || landing != name) || !ok && g.IntN(150) > 0 {
		return
	}
	if kind == tar.TypeLink && entry.Linkname == "" {
		entry.Linkname = g.path()
	}
	g.addParents(dir)
	below, covers := g.lower[landing]
	g.note("path through a link", landing != name)
	g.note("path twice in a layer", twice)
	g.note("file over a directory", below.Typeflag == tar.TypeDir && kind == tar.TypeReg)
	g.note("directory over a file", below.Typeflag == tar.TypeReg && kind == tar.TypeDir)
	g.note("whiteout", covers && kind == pullWhiteout)
	if kind != tar.TypeDir {
		pullForgetBelow(g.upper, landing)
	}
	g.upper[landing] = entry.Header
	if kind == pullWhiteout {
		name, entry.Typeflag = path.Join(path.Dir(name), ".wh."+path.Base(name)), tar.TypeReg
	}
	g.write(name, entry)
	// The marker need not be the first entry of its directory.
	if g.chance(5) {
		g.note("opaque directory", g.lower[dir].Typeflag == tar.TypeDir)
		g.write(path.Join(path.Dir(name), ".wh..wh..opq"), testbed.File{}.At(""))
	}
}

func (g *pullGenerator) hasDirectoryBelow(dir string) bool {
	for name, header := range g.upper {
		if header.Typeflag == tar.TypeDir && strings.HasPrefix(name, dir+"/") {
			return true
		}
	}
	return false
}

// linkable is a file of this layer to which a hard link at the path can lead, or else empty.
func (g *pullGenerator) linkable(at string) string {
	names := slices.DeleteFunc(slices.Sorted(maps.Keys(g.upper)), func(name string) bool {
		kind := g.upper[name].Typeflag
		return kind == tar.TypeDir || kind == pullWhiteout || strings.HasPrefix(name+"/", at+"/")
	})
	if len(names) == 0 {
		return ""
	}
	return pullOneOf(g, "", "", "/", "./") + pullOneOf(g, names...)
}

func (g *pullGenerator) addParents(dir string) {
	if _, exists := g.upper[dir]; exists || dir == "." {
		return
	}
	g.addParents(path.Dir(dir))
	g.upper[dir] = tar.Header{Typeflag: tar.TypeDir}
	// containerd looks for an implicit directory in each lower layer, and gives up where the path has a file in it.
	if g.tidy || g.chance(30) || g.wasFile(path.Dir(dir)) && g.chance(99) {
		entry := g.entry(tar.TypeDir)
		g.upper[dir] = entry.Header
		g.write(dir, entry)
		return
	}
	below := g.lower[dir]
	g.note("implicit directory of a lower layer", below.Typeflag == tar.TypeDir && below.Uid != 0)
	g.note("path through a lower layer's link", below.Typeflag == tar.TypeSymlink)
}

// wasFile reports whether an earlier layer has anything but a directory at this path or above it.
func (g *pullGenerator) wasFile(name string) bool {
	return name != "." && (g.files[name] || g.wasFile(path.Dir(name)))
}

func (g *pullGenerator) entry(kind byte) testbed.Entry {
	entry := testbed.Entry{Header: tar.Header{
		Typeflag: kind,
		Mode:     pullOneOf[int64](g, 0o644, 0o755, 0o755, 0o700, 0, 0o444, 0o777, 0o4755, 0o2775, 0o6711, 0o1777),
		Uid:      pullOneOf(g, 0, 0, 33, 1000, 3000000),
		Gid:      pullOneOf(g, 0, 0, 33, 1001, 3000001),
		ModTime:  time.Unix(pullOneOf(g, 0, -1, g.Int64N(pullNewestTime.Unix()), g.Int64N(pullNewestTime.Unix())), pullOneOf(g, 0, g.Int64N(1e9))),
		Format:   pullOneOf(g, tar.FormatPAX, tar.FormatGNU, tar.FormatUnknown),
	}}
	switch kind {
	case tar.TypeReg:
		// Some sizes are on either side of what a buffer is likely to hold.
		content := make([]byte, pullOneOf(g, 0, 1, 512, g.IntN(100), g.IntN(100), g.IntN(5000), g.IntN(5000), g.IntN(70<<10), 32<<10))
		if g.chance(2) {
			content = make([]byte, 1<<20+g.IntN(1<<20))
		}
		_, _ = rand.NewChaCha8([32]byte{byte(g.Uint32()), byte(g.Uint32())}).Read(content[:g.IntN(len(content)+1)])
		entry.Content = string(content)
	case tar.TypeSymlink:
		entry.Linkname = pullOneOf(g, "", "", "/", "/", "../", "../../") + pullOneOf(g, g.path(), g.path(), "a", "b", "..", "nowhere")
	case tar.TypeChar, tar.TypeBlock:
		// Majors 60 to 63 are for local use, so no driver is behind these.
		entry.Devmajor, entry.Devminor = 60+g.Int64N(4), g.Int64N(1000)
	}
	if kind != pullWhiteout && g.chance(25) {
		entry.Format, entry.PAXRecords = tar.FormatPAX, map[string]string{}
		for range 1 + g.IntN(2) {
			xattr := pullOneOf(g, pullXattrs...)
			entry.PAXRecords["SCHILY.xattr."+xattr[0]] = xattr[1]
		}
		if kind == tar.TypeDir && g.chance(20) {
			entry.PAXRecords["SCHILY.xattr.system.posix_acl_default"] = pullDefaultACL
		}
	}
	return entry
}

func (g *pullGenerator) write(name string, entry testbed.Entry) {
	entry.Name = pullOneOf(g, "", "", "", "./", "/") + name
	isLink := entry.Typeflag == tar.TypeSymlink
	g.note("hard link", entry.Typeflag == tar.TypeLink)
	g.note("absolute link", isLink && path.IsAbs(entry.Linkname))
	g.note("link with ..", isLink && strings.Contains(entry.Linkname, ".."))
	g.note("dangling link", isLink && strings.HasSuffix(entry.Linkname, "nowhere"))
	g.note("device", entry.Devmajor != 0)
	g.note("FIFO", entry.Typeflag == tar.TypeFifo)
	g.note("xattr", entry.PAXRecords != nil)
	g.note("set-uid", entry.Typeflag == tar.TypeReg && entry.Mode&0o4000 != 0)
	g.note("long name", len(name) > 255)
	g.entries = append(g.entries, entry)
	fmt.Fprintf(&g.listing, "  %c %04o %d:%d %s -> %q, %d bytes, %q\n",
		entry.Typeflag, entry.Mode, entry.Uid, entry.Gid, entry.Name, entry.Linkname, len(entry.Content), slices.Sorted(maps.Keys(entry.PAXRecords)))
}
