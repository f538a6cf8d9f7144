package crilog

import "path/filepath"

// spool reads one daemon's way of keeping output. Its follower calls one method at a time.
type spool interface {
	// resume corrects a position from an earlier run by what is still there. If the cursor was lost,
	// at is zero and lastLine is the end of the log. It returns how many bytes are known to be gone.
	resume(at *position, lastLine []byte) (lost int64, err error)
	// read converts some of what follows at into records in b, and moves at past it. With final set, no
	// more will be spooled. It reports whether another call may find more.
	read(at *position, b *batch, final bool) (more bool, err error)
	// trim frees the disk that the spool uses before at.
	trim(at position)
	cursorVersion() byte
	close()
}

func (s Source) open(order *order, maxLine int) spool {
	if s.JSONFile != "" {
		return &jsonSpool{path: s.JSONFile, lines: jsonLines{maxLine: maxLine}}
	}
	return &plainSpool{streams: s.plainFiles(), queue: order.newQueue(), maxBacklog: maxBacklog, maxLine: maxLine}
}

func (s Source) plainFiles() plainFiles { return plainFiles{{path: s.Stdout}, {path: s.Stderr}} }

// paths lists the files whose change means new output.
func (s Source) paths() []string {
	var paths []string
	for _, path := range []string{s.JSONFile, s.Stdout, s.Stderr} {
		if path != "" {
			paths = append(paths, filepath.Clean(path))
		}
	}
	return paths
}
