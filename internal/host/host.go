// Package host asks the kernel about containers, and acts on their processes, without a daemon.
//
// A PID may be reused at any time, so each function that takes one also takes the container's ID, and
// touches only processes whose cgroup path holds that ID.
package host
