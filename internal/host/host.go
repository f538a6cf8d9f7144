// Package host asks the kernel about containers, and acts on their processes, without a daemon.
// Its subpackages read cgroups and stats, and reach the programs under a daemon: containerd and its shims.
//
// A PID may be reused at any time, so each function that takes one also takes the container's ID, and
// touches only processes whose cgroup path holds that ID.
package host
