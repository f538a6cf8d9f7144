package validate

import (
	"strings"

	"golang.org/x/sys/unix"
)

// Path refuses paths that the kernel would, without quoting them.
//
// They must not reach runc. It quotes a path in its error, and an error that overflows the shim's pipe
// hangs it for good (moby/moby#37525, containerd/containerd#4434).
func Path(field string, paths ...string) error {
	for _, path := range paths {
		// PATH_MAX counts the closing NUL.
		if err := length(field, path, unix.PathMax-1); err != nil {
			return err
		}
		for element := range strings.SplitSeq(path, "/") {
			if len(element) > unix.NAME_MAX {
				return invalid("%s has an element of %d bytes, and the limit for a file's name is %d", field, len(element), unix.NAME_MAX)
			}
		}
	}
	return text(field, paths...)
}

func absolute(field string, paths ...string) error {
	if err := Path(field, paths...); err != nil {
		return err
	}
	for _, path := range paths {
		if !strings.HasPrefix(path, "/") {
			return invalid("%s %q is not an absolute path", field, path)
		}
	}
	return nil
}

func optionalAbsolute(field, path string) error {
	if path == "" {
		return nil
	}
	return absolute(field, path)
}
