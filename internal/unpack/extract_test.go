package unpack

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"path"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/containerd/containerd/v2/pkg/archive"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var layerTime = time.Unix(1_600_000_000, 0)

func tarOf(t *testing.T, headers ...tar.Header) []byte {
	var encoded bytes.Buffer
	writer := tar.NewWriter(&encoded)
	for i, header := range headers {
		header.Uid, header.Gid, header.ModTime = os.Getuid(), os.Getgid(), layerTime.Add(-time.Duration(i)*time.Second)
		header.Mode |= 0o700
		require.NoError(t, writer.WriteHeader(&header))
		_, err := io.CopyN(writer, rand.NewChaCha8([32]byte{byte(i)}), header.Size)
		require.NoError(t, err)
	}
	require.NoError(t, writer.Close())
	return encoded.Bytes()
}

// describe leaves out the times that the layer did not set.
func describe(t *testing.T, root string) map[string]string {
	tree := map[string]string{}
	require.NoError(t, filepath.Walk(root, func(name string, info fs.FileInfo, err error) error {
		if err != nil {
			return err
		}
		text := fmt.Sprint(info.Mode(), info.Sys().(*syscall.Stat_t).Nlink)
		if !info.ModTime().After(layerTime) {
			text += info.ModTime().String()
		}
		link, _ := os.Readlink(name)
		var data []byte
		if info.Mode().IsRegular() {
			data, err = os.ReadFile(name)
		}
		tree[strings.TrimPrefix(name, root)] = text + link + string(data)
		return err
	}))
	return tree
}

func randomHeader(random *rand.Rand, outside string) tar.Header {
	name := func() string {
		parts := []string{"a", "a", "b", "b", "c", "d", "e", "..", "."}
		picked := []string{"", "", "", "/", "./", "../"}[random.IntN(6)] + parts[random.IntN(len(parts))]
		for range random.IntN(3) {
			picked += "/" + parts[random.IntN(len(parts))]
		}
		return picked
	}
	header := tar.Header{Name: name(), Mode: random.Int64N(0o10000)}
	switch kind := random.IntN(20); {
	case kind < 9:
		header.Typeflag, header.Size = tar.TypeReg, []int64{0, 1, 512, 700, bufferSize + 1}[random.IntN(5)]
		header.Name += []string{"", "file", "file", "file"}[random.IntN(4)]
	case kind < 15:
		header.Typeflag = tar.TypeDir
	case kind < 17:
		header.Typeflag, header.Linkname = tar.TypeSymlink, []string{name(), outside, outside + "/kept"}[random.IntN(3)]
	case kind < 18:
		header.Typeflag, header.Name = tar.TypeReg, path.Join(header.Name, opaqueMarker)
	default:
		header.Typeflag, header.Name = tar.TypeReg, path.Join(path.Dir(header.Name), ".wh.a")
	}
	return header
}

// test/contract/pull_random_test.go does this on the daemon, as root, with more kinds of entry and with layers on top of each other.
func TestExtractionEqualsContainerds(t *testing.T) {
	const cases = 300
	outside := t.TempDir()
	require.NoError(t, os.WriteFile(outside+"/kept", []byte("kept"), 0o600))
	before := describe(t, outside)
	var accepted int
	for seed := range uint64(cases) {
		random := rand.New(rand.NewPCG(seed, 0))
		var headers []tar.Header
		for range 1 + random.IntN(12) {
			headers = append(headers, randomHeader(random, outside))
		}
		layer, theirs, ours := tarOf(t, headers...), t.TempDir(), t.TempDir()
		_, refusal := archive.Apply(t.Context(), theirs, bytes.NewReader(layer))
		_, err := extract(t.Context(), target{dir: ours, lowest: true}, bytes.NewReader(layer))
		if errors.Is(err, errAgain) {
			ours = t.TempDir()
			_, err = extract(t.Context(), target{dir: ours, lowest: true, again: true}, bytes.NewReader(layer))
		}
		require.Equal(t, refusal == nil, err == nil, "seed %d: containerd: %v; ours: %v", seed, refusal, err)
		if err == nil {
			accepted++
			require.Equal(t, describe(t, theirs), describe(t, ours), "seed %d", seed)
		}
		require.Equal(t, before, describe(t, outside), "seed %d", seed)
	}
	assert.Greater(t, accepted, cases/2)
}

func TestUnlistedDirectoryNeedsTheLayersBelow(t *testing.T) {
	file := tar.Header{Name: "tmp/file", Typeflag: tar.TypeReg}
	_, err := extract(t.Context(), target{dir: t.TempDir()}, bytes.NewReader(tarOf(t, tar.Header{Name: "tmp", Typeflag: tar.TypeDir}, file)))
	require.NoError(t, err)
	_, err = extract(t.Context(), target{dir: t.TempDir()}, bytes.NewReader(tarOf(t, file)))
	require.ErrorIs(t, err, errAgain)

	lower, upper := t.TempDir(), t.TempDir()
	require.NoError(t, os.Mkdir(lower+"/tmp", 0o700))
	require.NoError(t, os.Chmod(lower+"/tmp", fs.ModeSticky|0o777))
	_, err = extract(t.Context(), target{dir: upper, lowers: []string{lower}, again: true}, bytes.NewReader(tarOf(t, file)))
	require.NoError(t, err)
	info, err := os.Stat(upper + "/tmp")
	require.NoError(t, err)
	assert.Equal(t, fs.ModeDir|fs.ModeSticky|0o777, info.Mode())
}

func TestTimesOutOfRangeAreTheEpoch(t *testing.T) {
	assert.EqualValues(t, 1_600_000_000e9, nanoseconds(layerTime))
	for _, odd := range []time.Time{{}, time.Unix(-1, 0), time.Unix(1<<34, 0), time.Unix(1<<40, 0)} {
		assert.Zero(t, nanoseconds(odd), odd)
	}
}

func TestArchiveThatEndsInsideAFileFails(t *testing.T) {
	layer := tarOf(t, tar.Header{Name: "file", Typeflag: tar.TypeReg, Size: 2000})
	for _, length := range []int{512, 1500} {
		_, err := extract(t.Context(), target{dir: t.TempDir(), lowest: true}, bytes.NewReader(layer[:length]))
		assert.ErrorIs(t, err, io.ErrUnexpectedEOF, length)
	}
}
