package faults

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/criserver/criserver/test/testbed"
)

const (
	chaosWorkers = 3
	// A kill comes after up to so many steps have succeeded and a delay, so that a slow machine gets as far as a fast one.
	mostSteps    = 6
	longestDelay = 100 * time.Millisecond
)

// oldDaemonsDebris is what the distribution's daemons can leave when killed, and no client can free. With the
// latest stack nothing is excused.
func oldDaemonsDebris() []string {
	if testbed.IsLatest() {
		return nil
	}
	// containerd 1.6 tries at each start to remove a half-written bundle, and fails.
	return append(graphDriverDebris(), "file: /run/containerd/io.containerd.runtime.v2.task/")
}

// graphDriverDebris is the half-made layer of a create, where Docker keeps layers under its own directory.
func graphDriverDebris() []string {
	if testbed.IsLatest() || !testbed.IsDocker() {
		return nil
	}
	return []string{"layer or spool: ", "mount: /var/lib/docker/overlay2/"}
}

// TestChaos churns pods, each checked against a model at every step, while the server and the daemon
// are killed at random. The seed fixes what is done, though not how the steps interleave.
func TestChaos(t *testing.T) {
	seed, kills := uint64(setting(t, "FAULTS_SEED", 1)), setting(t, "FAULTS_KILLS", 16)
	t.Logf("FAULTS_SEED=%d FAULTS_KILLS=%d", seed, kills)
	t.Run("the server", func(t *testing.T) {
		(&chaos{node: use(t)}).run(seed, kills/2)
	})
	t.Run("the server and the daemon", func(t *testing.T) {
		(&chaos{node: use(t, oldDaemonsDebris()...), killsDaemon: true}).run(seed+1, kills-kills/2)
	})
}

func (c *chaos) run(seed uint64, kills int) {
	n, t := c.node, c.t
	cues := n.newCues()
	witness := n.RunPod(sharedPID).Start(cues.script(`i=0; until [ -e /cues/end ]; do i=$((i+1)); lines $i $i; sleep 0.2; done; echo $i >&2`))
	pid := n.pidOf(witness)
	stopWatching := n.watchLists(witness)

	workers, failed := errgroup.WithContext(t.Context())
	var calm atomic.Bool
	t.Cleanup(func() {
		calm.Store(true)
		_ = workers.Wait()
	})
	for worker := range uint64(chaosWorkers) {
		random := rand.New(rand.NewPCG(seed, worker+1))
		workers.Go(func() error {
			for !calm.Load() {
				if err := c.livePod(random, int32(8080+worker)); err != nil {
					return err
				}
				c.pods.Add(1)
			}
			return nil
		})
	}
	random := rand.New(rand.NewPCG(seed, 0))
	for ; kills > 0 && failed.Err() == nil; kills-- {
		for goal := c.steps.Load() + 1 + random.Int64N(mostSteps); c.steps.Load() < goal && failed.Err() == nil; {
			time.Sleep(5 * time.Millisecond)
		}
		time.Sleep(time.Duration(random.Int64N(int64(longestDelay))))
		c.kill(random)
	}
	calm.Store(true)
	require.NoError(t, errors.Join(workers.Wait(), stopWatching()))
	t.Logf("%d kills of the server, %d of the daemon; %d pods; %d calls cut short; %d starts ended by a kill; %d exits lost by the daemon",
		c.serverKills.Load(), c.daemonKills.Load(), c.pods.Load(), c.cutShort.Load(), c.failedStarts.Load(), c.lostExits.Load())

	n.requireListed(1, 1)
	n.requireUntouched(witness, pid)
	cues.signal("end")
	require.Zero(t, witness.WaitExit().GetExitCode())
	stdout, stderr := witness.Output()
	last, err := strconv.Atoi(strings.TrimSpace(stderr))
	require.NoError(t, err)
	assert.NoError(t, logHolds(stdout, last, c.daemonKills.Load() > 0))
}

type chaos struct {
	node
	killsDaemon bool
	// epoch is odd while something is down, so a call that saw one even value throughout met no fault.
	epoch atomic.Int64
	// These are the same for each alone.
	serverEpoch, daemonEpoch atomic.Int64

	serverKills, daemonKills, pods, steps, cutShort, failedStarts, lostExits atomic.Int64
}

func (c *chaos) kill(random *rand.Rand) {
	victims := random.IntN(10)
	server, daemon := victims < 5 || !c.killsDaemon, victims >= 3 && c.killsDaemon
	outage := time.Duration(random.Int64N(int64(300 * time.Millisecond)))
	c.epoch.Add(1)
	defer c.epoch.Add(1)
	if server {
		c.serverKills.Add(1)
		c.serverEpoch.Add(1)
		defer c.serverEpoch.Add(1)
		c.Server.Kill()
	}
	if daemon {
		c.daemonKills.Add(1)
		c.daemonEpoch.Add(1)
		defer c.daemonEpoch.Add(1)
		c.Daemon.Kill()
	}
	time.Sleep(outage)
	c.Server.Start()
	c.Daemon.Start()
	c.WaitReady()
}

// disturbedSince returns a function that tells whether there has been a fault since now.
func disturbedSince(epoch *atomic.Int64) func() bool {
	began := epoch.Load()
	return func() bool { return began%2 == 1 || epoch.Load() != began }
}

// insist repeats a call as kubelet does. A call that met no fault may not fail, except as Unavailable.
func (c *chaos) insist(what string, call func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(context.Background(), 3*testbed.Patience)
	defer cancel()
	for try := 0; ; try++ {
		disturbed := disturbedSince(&c.epoch)
		err := call(ctx)
		if err == nil {
			return nil
		}
		if ctx.Err() != nil || status.Code(err) == codes.AlreadyExists || status.Code(err) != codes.Unavailable && !disturbed() {
			return fmt.Errorf("%s, at try %d: %w", what, try+1, err)
		}
		if try == 0 {
			c.cutShort.Add(1)
		}
		time.Sleep(50 * time.Millisecond)
	}
}

// logHolds is numbered, except that a killed dockerd loses the output that it had read and not yet spooled.
func logHolds(output string, last int, daemonDied bool) error {
	if !testbed.IsDocker() || !daemonDied {
		return numbered(output, last)
	}
	previous := 0
	for line := range strings.Lines(output) {
		text, _, _ := strings.Cut(line, " ")
		if number, err := strconv.Atoi(text); err == nil {
			if number <= previous {
				return fmt.Errorf("the log has line %d after line %d", number, previous)
			}
			previous = number
		}
	}
	return nil
}
