package cgroup

import (
	"os"
	"sync"
	"time"

	"github.com/sirupsen/logrus"
)

const (
	// primeEvery is less than an RCU grace period and its callback take.
	primeEvery = 4 * time.Millisecond
	// primeFor ends the work for a start that is slow or hangs, where a grace period no longer matters.
	primeFor = 250 * time.Millisecond
)

// A Primer spares the OCI runtime a wait in the kernel as it moves a container's process into its cgroup.
//
// That move takes a lock which every fork holds for reading. Since Linux 6.0 the first writer after a quiet spell
// sleeps for an RCU grace period, and one that follows within another grace period does not (rcu_sync_enter in
// kernel/rcu/sync.c, and CGRP_ROOT_FAVOR_DYNMODS in include/linux/cgroup-defs.h). So while the daemon prepares a
// start, this process keeps moving itself into the cgroup that it is in. That changes nothing, but takes the lock.
type Primer struct {
	takeLock func() error

	mu sync.Mutex
	// starts counts those that have yet to get a process, and last is when the latest began.
	starts  int
	last    time.Time
	running bool
}

// NewPrimer returns a Primer, which does nothing before Begin.
func NewPrimer() *Primer { return &Primer{takeLock: rejoinOwnGroup} }

// Begin comes before a start. Call end once the process exists or the start has failed. Neither waits, and end can be repeated.
func (p *Primer) Begin() (end func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.starts++
	p.last = time.Now()
	if !p.running {
		p.running = true
		go p.run()
	}
	return sync.OnceFunc(func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.starts--
	})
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
	p.running = lastErr == nil && p.starts > 0 && time.Since(p.last) < primeFor
	return p.running
}

// rejoinOwnGroup looks the group up each time, because an operator may have moved this process.
func rejoinOwnGroup() error {
	own, err := OfProcess(os.Getpid(), "")
	if err != nil {
		return err
	}
	// All hierarchies share the lock. 0 stands for the writer.
	return own.Write("pids", "cgroup.procs", "0")
}
