package mounts

import (
	"context"
	"errors"
	"path"
	"strings"
	"sync"
	"unicode/utf8"

	"k8s.io/utils/lru"

	"github.com/criserver/criserver/internal/backend"
)

const (
	maxCachedImages = 256
	// maxCachedEntries bounds an image whose pods each mount at a new path.
	maxCachedEntries = 1024
	// maxLinks is the limit of runc's own resolver. The kernel's is lower.
	maxLinks = 255
)

var errNotCached = errors.New("the image must be read")

// ImageLinks follows paths through the links in images. It opens an image only for a file that it has not seen there.
type ImageLinks struct {
	reader backend.ImageFiles

	mu     sync.Mutex
	images *lru.Cache
}

// imageEntries is what is known of one image's files.
type imageEntries struct {
	// reading is a lock that a caller can give up on. Containers that start together read the image once.
	reading chan struct{}

	mu     sync.Mutex
	byPath map[string]backend.Entry
}

// NewImageLinks returns an ImageLinks that reads through the backend.
func NewImageLinks(reader backend.ImageFiles) *ImageLinks {
	return &ImageLinks{reader: reader, images: lru.New(maxCachedImages)}
}

// read runs work against the cache, and if that lacks a file, again with the image open.
func (l *ImageLinks) read(ctx context.Context, image *backend.Image, work func(backend.Readlink) error) error {
	entries := l.entries(image.ID)
	cacheOnly := entries.cached(func(string) (backend.Entry, error) { return backend.Entry{}, errNotCached })
	if err := work(cacheOnly); !errors.Is(err, errNotCached) {
		return err
	}
	select {
	case entries.reading <- struct{}{}:
		defer func() { <-entries.reading }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if err := work(cacheOnly); !errors.Is(err, errNotCached) {
		return err
	}
	entries.trim()
	return l.reader.ReadLinks(ctx, image, func(readlink backend.Readlink) error { return work(entries.cached(readlink)) })
}

func (l *ImageLinks) entries(imageID string) *imageEntries {
	l.mu.Lock()
	defer l.mu.Unlock()
	cached, _ := l.images.Get(imageID)
	entries, found := cached.(*imageEntries)
	if !found {
		entries = &imageEntries{reading: make(chan struct{}, 1), byPath: map[string]backend.Entry{}}
		l.images.Add(imageID, entries)
	}
	return entries
}

// cached returns a readlink that answers from the cache where it can, and fills the cache otherwise.
func (e *imageEntries) cached(readlink backend.Readlink) backend.Readlink {
	return func(name string) (backend.Entry, error) {
		e.mu.Lock()
		entry, found := e.byPath[name]
		e.mu.Unlock()
		if found {
			return entry, nil
		}
		entry, err := readlink(name)
		if err == nil {
			e.mu.Lock()
			defer e.mu.Unlock()
			e.byPath[name] = entry
		}
		return entry, err
	}
}

func (e *imageEntries) trim() {
	e.mu.Lock()
	defer e.mu.Unlock()
	if len(e.byPath) > maxCachedEntries {
		clear(e.byPath)
	}
}

// followLinks returns where a path leads, as an OCI runtime resolves a mount's destination: a missing
// file counts as a directory, and ".." stops at the root. Below a directory that a mount covers,
// the image's links are not followed. A path that no mount could name, such as a loop, is returned as it is.
func followLinks(spelled string, readlink backend.Readlink, covered func(dir string) bool) (string, error) {
	reached, rest := "/", spelled
	// inImage holds the directories passed so far whose contents are the image's.
	inImage := map[string]bool{"/": true}
	for links := 0; rest != ""; {
		var name string
		name, rest, _ = strings.Cut(rest, "/")
		next := path.Join(reached, name)
		if path.Dir(next) != reached || next == reached || !inImage[reached] {
			reached = next
			continue
		}
		entry, err := readlink(next)
		if err != nil {
			return "", err
		}
		if entry.Link == "" {
			reached, inImage[next] = next, entry.Dir && !covered(next)
			continue
		}
		if links++; links > maxLinks || !utf8.ValidString(entry.Link) {
			return spelled, nil
		}
		if rest = entry.Link + "/" + rest; path.IsAbs(entry.Link) {
			reached = "/"
		}
	}
	if reached == "/" {
		return spelled, nil
	}
	return reached, nil
}
