package runtime

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
)

// A model knows what the server has promised. Callers that race each other tell it of each answer, while
// the server crashes and the daemon stops, freezes and loses events. No later list may break a promise.
type model struct {
	rig *rig

	mu     sync.Mutex
	random *rand.Rand
	names  int
	// objects holds every pod and container whose ID a caller has been given.
	objects map[string]*promise
	ids     []string
}

type promise struct {
	// pod is nil for a pod.
	pod *promise
	// stage is the furthest state that an answer or a list has shown. A state never goes back.
	stage stage
	// doomed is set once a removal has been asked for. Until then no list may omit the object.
	doomed bool
}

type stage int

const (
	stageCreated stage = iota // or ready
	stageRunning
	stageEnded
	stageRemoved
)

func (m *model) intN(n int) int {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.random.IntN(n)
}

// pause sleeps for a time that no other goroutine is likely to pick, so that the seed decides who goes first.
func (m *model) pause(limit time.Duration) { time.Sleep(time.Duration(m.intN(int(limit)))) }

// pick returns one of the latest pods or containers, so that callers meet on the same objects.
func (m *model) pick(wantPod bool) (string, *promise) {
	m.mu.Lock()
	defer m.mu.Unlock()
	var ids []string
	for _, id := range slices.Backward(m.ids) {
		if object := m.objects[id]; (object.pod == nil) == wantPod && object.stage != stageRemoved && len(ids) < 4 {
			ids = append(ids, id)
		}
	}
	if len(ids) == 0 {
		return "", nil
	}
	id := ids[m.random.IntN(len(ids))]
	return id, m.objects[id]
}

func (m *model) newName() string {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.names++
	return fmt.Sprint("name-", m.names)
}

func (m *model) add(id string, pod *promise, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if err == nil {
		m.objects[id], m.ids = &promise{pod: pod}, append(m.ids, id)
	}
	m.expect(err)
}

func (m *model) reached(object *promise, stage stage, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if err == nil {
		object.stage = max(object.stage, stage)
	}
	m.expect(err)
}

func (m *model) doom(object *promise) {
	m.mu.Lock()
	defer m.mu.Unlock()
	object.doomed = true
}

// expect fails the test on an error that neither a race between callers nor a fault explains.
func (m *model) expect(err error) {
	explained := []codes.Code{codes.OK, codes.NotFound, codes.FailedPrecondition, codes.Unavailable, codes.DeadlineExceeded, codes.Canceled}
	if !errors.Is(err, errCrashed) {
		assert.Contains(m.rig.t, explained, errclass.Code(err), "%v", err)
	}
}

// act makes one call, and gives up on it after a while, as kubelet does.
func (m *model) act() {
	r := m.rig
	ctx, cancel := context.WithTimeout(r.t.Context(), time.Duration(1+m.intN(20))*250*time.Millisecond)
	defer cancel()
	podID, pod := m.pick(true)
	id, container := m.pick(false)
	switch choice := m.intN(20); {
	case pod == nil || choice < 2:
		options := [][]podOption{nil, {sharedPID}, {sandboxedHandler}, {hostNetwork}}[m.intN(4)]
		id, err := r.tryRunPod(ctx, m.newName(), options...)
		m.add(id, nil, err)
	case container == nil || choice < 7:
		script := []string{sleeper, stubborn, "exit 0", "sleep 2; exit 3"}[m.intN(4)]
		id, err := r.tryCreate(ctx, podID, m.newName(), script, [][]containerOption{nil, nil, {joinPodPID}}[m.intN(3)]...)
		m.add(id, pod, err)
	case choice < 13:
		m.reached(container, stageRunning, r.tryStart(ctx, id))
	case choice < 15:
		m.mu.Lock()
		outcome := stageCreated // The stop of a container that has not started promises nothing.
		if container.stage >= stageRunning {
			outcome = stageEnded
		}
		m.mu.Unlock()
		m.reached(container, outcome, r.tryStop(ctx, id, int64(m.intN(3))))
	case choice == 15:
		m.reached(container, stageCreated, r.tryUpdate(ctx, id, &runtimeapi.LinuxContainerResources{CpuShares: int64(2 + m.intN(1000))}))
	case choice == 16:
		_, err := r.tryExec(ctx, id, "sleep 2", int64(m.intN(4)))
		m.reached(container, stageCreated, err)
	case choice == 17:
		m.doom(container)
		m.reached(container, stageRemoved, r.tryRemove(ctx, id))
	case choice == 18:
		m.reached(pod, stageEnded, r.tryStopPod(ctx, podID))
	default:
		m.doom(pod)
		m.reached(pod, stageRemoved, r.tryRemovePod(ctx, podID))
	}
}

// observe lists, and holds the lists against the promises. It keeps the model's lock, so none is made meanwhile.
func (m *model) observe() {
	m.mu.Lock()
	defer m.mu.Unlock()
	t := m.rig.t
	pods, podsErr := m.rig.tryListPods(t.Context())
	containers, containersErr := m.rig.tryListContainers(t.Context())
	if podsErr != nil || containersErr != nil {
		return
	}
	listed := map[string]stage{}
	for _, p := range pods {
		listed[p.GetId()] = map[runtimeapi.PodSandboxState]stage{ready: stageCreated, notReady: stageEnded}[p.GetState()]
	}
	for _, c := range containers {
		listed[c.GetId()] = map[runtimeapi.ContainerState]stage{created: stageCreated, running: stageRunning, exited: stageEnded}[c.GetState()]
	}
	for id, object := range m.objects {
		stage, found := listed[id]
		if !found {
			assert.True(t, object.doomed || object.pod != nil && object.pod.doomed, "%s is missing from a list", id)
			stage = stageRemoved
		}
		assert.GreaterOrEqual(t, stage, object.stage, "%s has gone back to an earlier state", id)
		object.stage = max(object.stage, stage)
		if object.pod != nil && object.pod.stage == stageRemoved {
			assert.False(t, found, "%s has outlived its pod", id)
		}
	}
}

// strike causes one fault, and ends it.
func (m *model) strike() {
	r := m.rig
	switch m.intN(6) {
	case 0, 1:
		r.crash()
		m.pause(2 * time.Second)
		r.launch()
	case 2:
		r.daemon.SetDown(true)
		m.pause(4 * time.Second)
		r.daemon.SetDown(false)
	case 3:
		r.daemon.SetFrozen(true)
		m.pause(10 * time.Second)
		r.daemon.SetFrozen(false)
	case 4:
		for _, p := range r.service().pods.All() {
			if p.View().GetPauseOptional() {
				r.daemon.Exit(p.Key(), backend.KilledCode)
			}
		}
	default:
		r.daemon.DropEvents(true)
		m.pause(5 * time.Second)
		r.daemon.DropEvents(false)
	}
}

func (m *model) run(length time.Duration) {
	r := m.rig
	// The callers leave no lull, and late pause containers are to race with them.
	r.lullPatience = 300 * time.Millisecond
	r.restart()
	// A step takes time before it has its effect, and again before its answer arrives.
	r.intercept(func(_ context.Context, _ string, do func() error) error {
		m.pause(40 * time.Millisecond)
		err := do()
		m.pause(40 * time.Millisecond)
		return err
	})
	ends := time.Now().Add(length)
	var actors sync.WaitGroup
	repeat := func(gap time.Duration, work func()) {
		actors.Go(func() {
			for m.pause(gap); time.Now().Before(ends) && !r.t.Failed(); m.pause(gap) {
				work()
			}
		})
	}
	for range 4 {
		repeat(500*time.Millisecond, m.act)
	}
	repeat(200*time.Millisecond, m.observe)
	repeat(10*time.Second, m.strike)
	actors.Wait()

	r.intercept(nil)
	r.awaitReady()
	r.settle()
	r.settle() // The first finds a create that waits for its caller still under way.
	m.observe()
	r.audit()

	time.Sleep(longestPauseRetry)
	r.settle()
	for _, c := range r.containers() {
		inUse := c.GetState() == running && !r.service().containers.ByID(c.GetId()).askedToStop.Load()
		if podID := c.GetPodSandboxId(); inUse && r.podStatus(podID).GetState() == ready {
			assert.True(r.t, r.pauseRuns(podID), "pod %s has no pause container", podID)
		}
	}
}

func TestRacingCallsAndFaultsBreakNoPromise(t *testing.T) {
	first, count := 1, 6
	if seeds := os.Getenv("MODEL_SEEDS"); seeds != "" {
		_, err := fmt.Sscanf(seeds, "%d+%d", &first, &count)
		require.NoError(t, err, "MODEL_SEEDS is FIRST+COUNT")
	}
	for seed := first; seed < first+count; seed++ {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			t.Parallel()
			onBoth(t, func(t *testing.T, r *rig) {
				m := &model{rig: r, random: rand.New(rand.NewPCG(uint64(seed), 0)), objects: map[string]*promise{}}
				m.run(time.Minute)
				assert.Greater(t, len(m.objects), 5, "too few calls succeeded for the run to mean anything")
			})
		})
	}
}
