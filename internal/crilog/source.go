// Package crilog follows a container's spooled output and writes it in CRI's log format.
package crilog

// Source says where a daemon spools a container's output. The files may not exist yet.
type Source struct {
	// JSONFile is the current file of Docker's json-file driver, which rotates to NAME.1, NAME.2 and so on.
	JSONFile string
	// Stdout and Stderr are plain files that only grow. What has been read is punched out of them.
	Stdout string
	Stderr string
}
