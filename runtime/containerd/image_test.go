package containerd

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/containerd/containerd/v2/core/images"
	"github.com/opencontainers/go-digest"
	imagespec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
)

func TestImageNames(t *testing.T) {
	sum := func(start string) string { return "sha256:" + start + strings.Repeat("0", 64-len(start)) }
	index := newImageIndex(nil)
	add := func(id, target string, names ...string) *storedImage {
		shared := &manifest{id: id}
		for _, name := range names {
			record := images.Image{Name: name, Target: imagespec.Descriptor{Digest: digest.Digest(target)}}
			index.add(&imageRecord{Image: record, reference: parseName(name), manifest: shared})
		}
		return index.image(id)
	}
	pulled := add(sum("ab1"), sum("c1"), sum("ab1"), "docker.io/library/web:1", "web:1", "docker.io/library/web@"+sum("c1"))
	imported := add(sum("ab2"), sum("c2"), "tool:2", "Not A Reference")

	for name, want := range map[string]*storedImage{
		sum("ab1"): pulled, "ab1": pulled, "sha256:ab2": imported,
		"docker.io/library/web:1":                    pulled,
		"docker.io/library/web:ignored@" + sum("c1"): pulled,
		"docker.io/library/tool:2":                   imported,
		"docker.io/library/tool@" + sum("c2"):        imported,
	} {
		found, err := index.find(name)
		require.NoError(t, err, name)
		assert.Equal(t, want, found, name)
	}
	for name, want := range map[string]errclass.Class{
		"ab": errclass.Invalid, "": errclass.NotFound, "sha256:": errclass.NotFound,
		"docker.io/library/web:2": errclass.NotFound, "docker.io/library/other@" + sum("c1"): errclass.NotFound,
	} {
		_, err := index.find(name)
		require.ErrorIs(t, err, want, name)
	}
	assert.Equal(t, []string{"docker.io/library/web:1"}, pulled.describe().RepoTags)
	assert.Equal(t, []string{"docker.io/library/web@" + sum("c1")}, pulled.describe().RepoDigests)
	assert.Equal(t, []string{"docker.io/library/tool:2"}, imported.describe().RepoTags)
}

func TestAccountsFileStaysInsideTheImage(t *testing.T) {
	outside := filepath.Join(t.TempDir(), "outside")
	require.NoError(t, os.WriteFile(outside, []byte("the host's"), 0o600))
	root := t.TempDir()
	in := func(name string) string { return filepath.Join(root, name) }
	require.NoError(t, os.WriteFile(in("real"), []byte("the image's"), 0o600))
	require.NoError(t, os.Symlink("/../../real", in("link")))
	require.NoError(t, os.Symlink(outside, in("escape")))
	require.NoError(t, os.Symlink("loop", in("loop")))
	require.NoError(t, unix.Mkfifo(in("fifo"), 0o600))
	require.NoError(t, os.WriteFile(in("huge"), nil, 0o600))
	require.NoError(t, os.Truncate(in("huge"), backend.MaxAccountsFile+1))

	for name, want := range map[string]string{"/link": "the image's", "/escape": "", "/missing": "", "/real/below": ""} {
		text, err := readAccountsFile(root, name)
		require.NoError(t, err, name)
		assert.Equal(t, want, string(text), name)
	}
	for _, name := range []string{"/fifo", "/huge", "/loop", "/"} {
		_, err := readAccountsFile(root, name)
		assert.ErrorIs(t, err, errclass.Invalid, name)
	}
}
