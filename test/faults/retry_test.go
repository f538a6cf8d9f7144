package faults

import (
	"context"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/criserver/criserver/test/inventory"
	"github.com/criserver/criserver/test/testbed"
)

// A creation is a RunPodSandbox or CreateContainer that can be sent again and again.
type creation struct {
	send func(context.Context) (id string, err error)
	// slow is the step that is to be held, and stage the word for it in a timeout's error.
	slow  func(step) bool
	stage string
	// count is the number of such objects in the lists.
	count func() int
}

func forEachCreation(t *testing.T, test func(node, *interceptor, creation)) {
	t.Run("RunPodSandbox", func(t *testing.T) {
		n := use(t)
		steps, config := n.intercept(), n.PodConfig(sharedPID, hostPort(8080))
		test(n, steps, creation{
			send: func(ctx context.Context) (string, error) {
				pod, err := n.runPod(ctx, config)
				if err != nil {
					return "", err
				}
				return pod.ID, nil
			},
			slow: after("portmap ADD", ""), stage: "CNI",
			count: func() int { pods, _ := n.lists(); return len(pods) },
		})
	})
	t.Run("CreateContainer", func(t *testing.T) {
		n := use(t)
		steps, pod := n.intercept(), n.RunPod()
		config := pod.ContainerConfig()
		test(n, steps, creation{
			send: func(ctx context.Context) (string, error) {
				c, err := n.createContainer(ctx, pod, config)
				if err != nil {
					return "", err
				}
				return c.ID, nil
			},
			slow: after(createStep(), config.GetMetadata().GetName()), stage: testbed.Backend(),
			count: func() int { _, containers := n.lists(); return len(containers) },
		})
	})
}

// timeOut sends the creation until its error names the held stage. On a busy machine the client's own timer may come first.
func (n node) timeOut(c creation) {
	n.t.Helper()
	n.waitUntil("a timeout that names its stage", func() bool {
		_, err := c.send(n.shortly())
		requireCode(n.t, codes.DeadlineExceeded, err)
		return strings.Contains(status.Convert(err).Message(), c.stage)
	})
}

func TestRetryJoinsTheAttemptThatTimedOut(t *testing.T) {
	forEachCreation(t, func(n node, steps *interceptor, c creation) {
		held := steps.hold(c.slow)
		n.timeOut(c)
		held.waitCaught()
		n.timeOut(c)
		assert.Zero(n.t, c.count(), "what no caller has seen is not listed")

		held.release()
		id, err := c.send(n.ctx())
		require.NoError(n.t, err)
		assert.EqualValues(n.t, 1, held.caught.Load(), "the work is done once")
		assert.Equal(n.t, 1, c.count())

		_, err = c.send(n.ctx())
		requireCode(n.t, codes.AlreadyExists, err)
		assert.ErrorContains(n.t, err, id)
		assert.Equal(n.t, 1, c.count())
	})
}

func TestCancelledCreationLeaksNothing(t *testing.T) {
	forEachCreation(t, func(n node, steps *interceptor, c creation) {
		n.requireWorks() // The node's first pod makes what all share.
		audit := n.auditFromHere()
		held := steps.hold(c.slow)
		ctx, cancel := context.WithCancel(n.ctx())
		result := inBackground(func() error { return errorOf(c.send(ctx)) })
		held.waitCaught()
		ended := n.metrics()
		cancel()
		requireCode(n.t, codes.Canceled, result())
		n.waitUntil("the server to see the cancellation", func() bool { return cancelledCalls(n.metrics()) > cancelledCalls(ended) })
		held.release()
		audit()

		require.NoError(n.t, errorOf(c.send(n.ctx())), "the name is free again")
	})
}

func TestTimedOutPodThatIsNeverRetriedLeaksNothing(t *testing.T) {
	n := use(t)
	steps, config := n.intercept(), n.PodConfig(sharedPID, hostPort(8080))
	audit := n.auditFromHere()
	held := steps.hold(after("portmap ADD", ""))
	n.timeOut(creation{stage: "CNI", send: func(ctx context.Context) (string, error) { return "", errorOf(n.runPod(ctx, config)) }})
	held.waitCaught()
	require.Len(t, inventory.Leases(), 1)
	held.release()
	audit()
}

func TestCancelledStartIsFinished(t *testing.T) {
	n := use(t)
	steps := n.intercept()
	c := n.RunPod().Create(testbed.Shell("echo once; exec sleep 86400"))
	held := steps.hold(before(startStep(), c.ID))
	ctx, cancel := context.WithCancel(n.ctx())
	result := inBackground(func() error { return n.startContainer(ctx, c.ID) })
	held.waitCaught()
	cancel()
	requireCode(t, codes.Canceled, result())
	held.release()
	n.waitUntil("the container to run", func() bool { return c.Status().GetState() == running })
	c.WaitOutput("once")
}

func cancelledCalls(metrics map[string]float64) (count float64) {
	for series, value := range metrics {
		if strings.HasPrefix(series, "criserver_requests_total") && strings.Contains(series, `"Canceled"`) {
			count += value
		}
	}
	return count
}
