package cgroup

import (
	"runtime"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/containerd/containerd/v2/pkg/kernelversion"
	"github.com/moby/sys/mountinfo"
	"github.com/prometheus/procfs"
	"github.com/sirupsen/logrus"
)

const (
	// primeEvery is usually less than an RCU grace period takes.
	primeEvery = 4 * time.Millisecond
	// primeFor ends the work for a start that is slow or hangs, where a grace period no longer matters.
	primeFor = 250 * time.Millisecond
)

// A Primer spares the OCI runtime a wait in the kernel as it moves a container's process into its cgroup.
//
// That move takes cgroup_threadgroup_rwsem, which every fork holds for reading. The first writer after a quiet spell
// sleeps for an RCU grace period, and one that follows within another grace period does not (rcu_sync_enter in
// Linux's kernel/rcu/sync.c). So while the daemon prepares a start, this process keeps moving itself into the
// cgroup that it is already in, which takes the same lock.
type Primer struct {
	helps bool
	// crowd is the number of starts that leave no core idle, so that a sleep costs nothing and priming would.
	crowd    int
	takeLock func() error

	mu sync.Mutex
	// starts counts those that have yet to get a process.
	starts  int
	running bool
}

// NewPrimer returns a Primer, which does nothing before Begin, nor unless PrimingHelps.
func NewPrimer() *Primer {
	return &Primer{helps: PrimingHelps(), crowd: max(2, runtime.NumCPU()), takeLock: rejoinOwnGroup}
}

// PrimingHelps reports whether the kernel has that wait. It has none before Linux 6.0, nor with the mount option
// favordynmods (CGRP_ROOT_FAVOR_DYNMODS in include/linux/cgroup-defs.h).
func PrimingHelps() bool {
	recent, _ := kernelversion.GreaterEqualThan(kernelversion.KernelVersion{Kernel: 6})
	mounts, _ := mountinfo.GetMounts(mountinfo.FSTypeFilter("cgroup", "cgroup2"))
	return recent && !slices.ContainsFunc(mounts, favorsMoves)
}

func favorsMoves(mount *mountinfo.Info) bool {
	return slices.Contains(strings.Split(mount.VFSOptions, ","), "favordynmods")
}

// Begin comes before a start. Call end once the process exists or the start has failed. Neither waits, and end can be repeated.
func (p *Primer) Begin() (end func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.starts++
	if p.helps && !p.running {
		p.running = true
		go p.run()
	}
	end = sync.OnceFunc(func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.starts--
	})
	time.AfterFunc(primeFor, end)
	return end
}

func (p *Primer) run() {
	var err error
	for p.keepRunning(err) {
		if err = p.takeLock(); err != nil {
			logrus.WithError(err).Debug("Could not prime the kernel's cgroup lock")
		}
		time.Sleep(primeEvery)
	}
}

func (p *Primer) keepRunning(lastErr error) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.running = lastErr == nil && p.starts > 0 && p.starts < p.crowd
	return p.running
}

// rejoinOwnGroup looks the group up each time, because an operator may have moved this process. Only a move
// between the lookup and the write is undone.
func rejoinOwnGroup() error {
	self, err := procfs.Self()
	if err != nil {
		return err
	}
	own, err := OfProcess(self.PID, "")
	if err != nil {
		return err
	}
	// All hierarchies share the lock. 0 stands for the writer.
	return own.Write("pids", "cgroup.procs", "0")
}
