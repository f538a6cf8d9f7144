package backend

import "context"

// LinkReader reads the symbolic links in images.
type LinkReader interface {
	// ReadLinks lends read a view of an image's files. Opening one is slow, so the core caches the answers.
	ReadLinks(ctx context.Context, image *Image, read func(Readlink) error) error
}

// Readlink describes one file in an image. The path is absolute and clean, and none of its parents is a link.
type Readlink func(path string) (Entry, error)

// Entry is what matters of a file to a path that passes through it. It is zero for an absent file.
type Entry struct {
	Dir bool
	// Link is the text of a symbolic link.
	Link string
}
