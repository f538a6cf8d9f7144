package faults

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strconv"
	"strings"
	"sync"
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
	// linesLostPerKill is the most that a killed dockerd may have read of the witness's slow output, and not yet spooled.
	linesLostPerKill = 2
)

// oldDaemonsDebris is what the distribution's daemons can leave when killed, and no client can free. With the
// latest stack only [node.excuseForgottenCreates] excuses anything.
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

// TestChaos churns pods and images, each checked against a model at every step, while the server and the daemon are
// killed, and they, the shims and runc are frozen. The seed fixes what is done, though not how the steps interleave.
func TestChaos(t *testing.T) {
	seed, kills, freezes := uint64(setting(t, "FAULTS_SEED", 1)), setting(t, "FAULTS_KILLS", 16), setting(t, "FAULTS_FREEZES", 8)
	t.Logf("FAULTS_SEED=%d FAULTS_KILLS=%d FAULTS_FREEZES=%d", seed, kills, freezes)
	t.Run("kills of the server", func(t *testing.T) {
		(&chaos{node: use(t)}).run(seed, kills/2, 0)
	})
	t.Run("freezes alone", func(t *testing.T) {
		(&chaos{node: use(t), onlyFreezes: true}).run(seed+2, 0, freezes-freezes/4)
	})
	t.Run("kills of both, and freezes", func(t *testing.T) {
		(&chaos{node: use(t, oldDaemonsDebris()...), killsDaemon: true}).run(seed+1, kills-kills/2, freezes/4)
	})
}

func (c *chaos) run(seed uint64, kills, freezes int) {
	n, t := c.node, c.t
	images := c.newImageModel()
	cues := n.newCues()
	witness := n.RunPod(sharedPID).Start(cues.script(`i=0; until [ -e /cues/end ]; do i=$((i+1)); lines $i $i; sleep 0.2; done; echo $i >&2`))
	pid := n.pidOf(witness)
	stopWatching := n.watchLists(witness)

	rest := func() {}
	if freezes > 0 {
		rest = n.loadCPUs()
	}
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
	workers.Go(func() error {
		for random := rand.New(rand.NewPCG(seed, chaosWorkers+1)); !calm.Load(); {
			if err := images.live(random); err != nil {
				return err
			}
		}
		return nil
	})
	random := rand.New(rand.NewPCG(seed, 0))
	for kills+freezes > 0 && failed.Err() == nil {
		for goal := c.steps.Load() + 1 + random.Int64N(mostSteps); c.steps.Load() < goal && failed.Err() == nil; {
			time.Sleep(5 * time.Millisecond)
		}
		time.Sleep(time.Duration(random.Int64N(int64(longestDelay))))
		if random.IntN(kills+freezes) < kills {
			c.kill(random)
			kills--
		} else {
			c.freeze(random)
			freezes--
		}
	}
	calm.Store(true)
	rest()
	require.NoError(t, errors.Join(workers.Wait(), stopWatching()))
	t.Logf("%d kills of the server, %d of the daemon, %d of them at once; %d freezes; %d pods; %d calls cut short or turned away; "+
		"%d starts ended by a kill; %d kills lost an exit; %d cut a log",
		c.serverKills.Load(), c.daemonKills.Load(), c.doubleKills.Load(), c.freezes.Load(), c.pods.Load(), c.cutShort.Load(),
		c.failedStarts.Load(), c.lostExits.count(), c.cutLogs.count())
	// Each takes a kill within a moment of an exit, so it must stay the exception.
	assert.LessOrEqual(t, c.lostExits.count(), 2+c.doubleKills.Load()/5, "kills that lost an exit")
	assert.LessOrEqual(t, c.cutLogs.count(), 2+c.daemonKills.Load()/5, "kills that cut a log")

	if c.daemonKills.Load() > 0 {
		n.excuseForgottenCreates((chaosWorkers+1)*int(c.daemonKills.Load()), func(id string) bool {
			_, told := c.ids.Load(id)
			return !told
		})
	}
	n.requireListed(1, 1)
	n.requireUntouched(witness, pid)
	cues.signal("end")
	require.Zero(t, witness.WaitExit().GetExitCode())
	stdout, stderr := witness.Output()
	last, err := strconv.Atoi(strings.TrimSpace(stderr))
	require.NoError(t, err)
	assert.NoError(t, logHolds(stdout, last, onBackend(linesLostPerKill, 0)*int(c.daemonKills.Load())))
	witness.Pod.Remove()
	images.requireNothingLeft()
}

type chaos struct {
	node
	killsDaemon, onlyFreezes bool
	// epoch is odd while something is down, so a call that saw one even value throughout met no kill.
	epoch atomic.Int64
	// These are the same for the daemon, for both at once, and for a freeze that may make the server turn calls away.
	daemonEpoch, doubleEpoch, stallEpoch atomic.Int64

	serverKills, daemonKills, doubleKills, freezes, pods, steps, cutShort, failedStarts atomic.Int64
	lostExits, cutLogs                                                                  killSet
	// ids holds the ID of each pod and container that the server has made for the run.
	ids sync.Map
}

// killSet holds the numbers of the kills that did some harm. One kill can do it to many containers.
type killSet struct{ numbers sync.Map }

func (s *killSet) add(kills *atomic.Int64) { s.numbers.Store(kills.Load(), nil) }

func (s *killSet) count() (count int64) {
	for range s.numbers.Range {
		count++
	}
	return count
}

func (c *chaos) kill(random *rand.Rand) {
	victims := random.IntN(10)
	server, daemon := victims < 5 || !c.killsDaemon, victims >= 3 && c.killsDaemon
	outage := time.Duration(random.Int64N(int64(300 * time.Millisecond)))
	c.epoch.Add(1)
	defer c.epoch.Add(1)
	if server && daemon {
		c.doubleKills.Add(1)
		c.doubleEpoch.Add(1)
		defer c.doubleEpoch.Add(1)
	}
	if server {
		c.serverKills.Add(1)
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

// insist repeats a call as kubelet does. A call that met no kill may not fail, except as Unavailable. With
// freezes alone it may only be turned away, while the daemon is frozen.
func (c *chaos) insist(what string, call func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(context.Background(), 3*testbed.Patience)
	defer cancel()
	for try := 0; ; try++ {
		disturbed, stalled := disturbedSince(&c.epoch), disturbedSince(&c.stallEpoch)
		err := call(ctx)
		if err == nil {
			return nil
		}
		excused := status.Code(err) == codes.Unavailable || disturbed() && status.Code(err) != codes.AlreadyExists
		if c.onlyFreezes {
			excused = excused && stalled() && strings.Contains(err.Error(), "new calls are turned away")
		}
		if ctx.Err() != nil || !excused {
			return fmt.Errorf("%s, at try %d: %w", what, try+1, err)
		}
		if try == 0 {
			c.cutShort.Add(1)
		}
		time.Sleep(50 * time.Millisecond)
	}
}

// logHolds is numbered, but allows so many of the lines to be missing or torn.
func logHolds(output string, last, mayLose int) error {
	if mayLose == 0 {
		return numbered(output, last)
	}
	previous, whole := 0, 0
	for line := range strings.Lines(output) {
		number, err := strconv.Atoi(strings.TrimSuffix(line, padding+"\n"))
		if err != nil {
			continue
		}
		if number <= previous || number > last {
			return fmt.Errorf("the log has line %d after line %d", number, previous)
		}
		previous, whole = number, whole+1
	}
	if whole == 0 || last-whole > mayLose {
		return fmt.Errorf("%w: it has %d of %d", errLinesMissing, whole, last)
	}
	return nil
}

var errLinesMissing = errors.New("the log lacks too many lines")

func TestTheLogCheckCanFail(t *testing.T) {
	log := func(numbers ...int) (text string) {
		for _, number := range numbers {
			text += fmt.Sprint(number, padding, "\n")
		}
		return text
	}
	require.NoError(t, logHolds(log(1, 2, 4), 4, 1))
	for name, output := range map[string]string{"empty": "", "short": log(1, 4), "repeating": log(1, 2, 2, 3, 4), "out of order": log(1, 3, 2, 4)} {
		assert.Error(t, logHolds(output, 4, 1), name)
	}
	assert.Error(t, logHolds("", 4, 4), "an empty log never passes")
}
