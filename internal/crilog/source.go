// Package crilog follows a container's spooled output and writes it in CRI's log format.
//
// A daemon writes each container's output to a spool: files that keep filling while criserver is down.
// Docker's spool is its json-file log. containerd's is a plain file for stdout and another for stderr.
//
//   - The Manager has one watcher, which wakes a container's Follower when its spool changes.
//   - The Follower runs a transcoder, which copies the spool to the log in batches. A cursor file ties the
//     two together, so that after a crash each line is still logged exactly once.
//   - A plain spool does not say how stdout and stderr were interleaved. The watcher works that out from
//     inotify's events, and records it as segments (order.go).
//   - A tap is a second reader of a plain spool, for an attached client.
package crilog

// Source says where a daemon spools a container's output. The files may not exist yet.
type Source struct {
	// JSONFile is the current file of Docker's json-file driver, which rotates to NAME.1, NAME.2 and so on.
	JSONFile string
	// Stdout and Stderr are plain files that only grow. What has been read is freed by punching a hole.
	Stdout string
	Stderr string
}
