package faults

import (
	"math/rand/v2"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/criserver/criserver/test/inventory"
	"github.com/criserver/criserver/test/testbed"
)

const longestFreeze = 15 * time.Second

// freeze stops one kind of process for a spell. The kinds take turns, so that a short run has each.
// Short spells are the more common, because they fall between more of the steps.
func (c *chaos) freeze(random *rand.Rand) {
	share := random.Float64()
	spell := time.Duration(share * share * float64(longestFreeze))
	kinds := []func(time.Duration){c.freezeDaemon, c.freezeShims, c.freezeRuntimes, c.freezeServer}
	if testbed.IsDocker() {
		kinds = append(kinds, func(spell time.Duration) { freezeFor(&c.Containerd.Process, spell) })
	}
	turn := int(c.freezes.Add(1) - 1)
	if turn == 0 {
		spell = max(spell, longSpell)
	}
	kinds[turn%len(kinds)](spell)
}

func freezeFor(p *testbed.Process, spell time.Duration) {
	p.Freeze()
	time.Sleep(spell)
	p.Thaw()
}

func (c *chaos) freezeServer(spell time.Duration) { freezeFor(&c.Server.Process, spell) }

func (c *chaos) freezeDaemon(spell time.Duration) {
	c.stallEpoch.Add(1)
	defer c.stallEpoch.Add(1)
	freezeFor(&c.Daemon.Process, spell)
	c.WaitReady()
}

func (c *chaos) freezeShims(spell time.Duration) { freezeMatching(inventory.Process.IsShim, spell) }

func (c *chaos) freezeRuntimes(spell time.Duration) {
	freezeMatching(func(p inventory.Process) bool {
		program, _, _ := strings.Cut(p.Command, " ")
		return filepath.Base(program) == "runc"
	}, spell)
}

// freezeMatching also stops the processes that appear during the spell. The node has a PID namespace
// of its own, so they are all this suite's.
func freezeMatching(matches func(inventory.Process) bool, spell time.Duration) {
	frozen := map[int]bool{}
	for end := time.Now().Add(spell); len(frozen) == 0 && time.Until(end) > -time.Second || time.Now().Before(end); time.Sleep(5 * time.Millisecond) {
		for _, p := range inventory.Processes() {
			if matches(p) && !frozen[p.PID] {
				frozen[p.PID] = unix.Kill(p.PID, unix.SIGSTOP) == nil
			}
		}
	}
	for pid := range frozen {
		_ = unix.Kill(pid, unix.SIGCONT) // It may have been killed.
	}
}
