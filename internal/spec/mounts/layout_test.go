package mounts

import (
	"context"
	"testing"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
)

// linkedImage has these links, and a directory at every other path.
type linkedImage struct {
	backend.Backend
	links  map[string]string
	opened int
}

func (i *linkedImage) ReadLinks(_ context.Context, _ *backend.Image, read func(backend.Readlink) error) error {
	i.opened++
	return read(func(path string) (backend.Entry, error) {
		return backend.Entry{Link: i.links[path], Dir: i.links[path] == ""}, nil
	})
}

func mountsAt(paths ...string) []*runtimeapi.Mount {
	var mounts []*runtimeapi.Mount
	for _, path := range paths {
		mounts = append(mounts, &runtimeapi.Mount{ContainerPath: path})
	}
	return mounts
}

func TestAnImageIsOpenedOnlyForPathsThatAreNew(t *testing.T) {
	files := &linkedImage{links: map[string]string{"/var/run": "../run"}}
	links := NewImageLinks(files)
	lay := func(id string, paths ...string) backend.Layout {
		layout, err := links.Lay(t.Context(), &backend.Image{ID: id}, mountsAt(usualPaths...), mountsAt(paths...))
		require.NoError(t, err)
		return layout
	}
	lay("a")
	assert.Zero(t, files.opened)
	for range 2 {
		assert.Empty(t, lay("a", "/data").Moved, "a path that meets no other keeps its spelling")
	}
	assert.Equal(t, map[string]string{"/var/run/secrets/kubernetes.io/serviceaccount": "/run/secrets/kubernetes.io/serviceaccount"}, lay("a", "/run").Moved)
	assert.Equal(t, 1, files.opened)
	lay("b", "/data")
	assert.Equal(t, 2, files.opened)
}

func TestPathsThatNoMountCouldNameKeepTheirSpelling(t *testing.T) {
	links := NewImageLinks(&linkedImage{links: map[string]string{"/loop": "/loop", "/root": "../..", "/odd": "\xff", "/dev/x": "/elsewhere"}})
	for _, path := range []string{"/loop/below", "/root", "/odd", "/dev/x"} {
		image := &backend.Image{ID: "a", Config: ocispec.ImageConfig{Volumes: map[string]struct{}{path: {}, "/": {}}}}
		layout, err := links.Lay(t.Context(), image, nil, nil)
		require.NoError(t, err)
		assert.Equal(t, []backend.Volume{{Declared: path, Path: path}}, layout.Volumes)
	}
}

func TestOfTwoSpellingsOfOnePlaceTheLongerIsMounted(t *testing.T) {
	asked := []*runtimeapi.Mount{{ContainerPath: "/var/run/app", HostPath: "/long"}, {ContainerPath: "/run/app", HostPath: "/short"}}
	layout, err := NewImageLinks(&linkedImage{links: map[string]string{"/var/run": "/run"}}).Lay(t.Context(), &backend.Image{}, nil, asked)
	require.NoError(t, err)
	arranged := ArrangeIn(layout, nil, asked)
	require.Len(t, arranged, 1)
	assert.Equal(t, "/long", arranged[0].GetHostPath())
}
