package faults

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/containerd/nri/pkg/api"
	"github.com/containerd/nri/pkg/stub"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/inventory"
	"github.com/criserver/criserver/test/testbed"
)

func TestCommandWhoseCallWasCutShortIsEnded(t *testing.T) {
	for name, victim := range map[string]func(node) *testbed.Process{
		"by the server's death": func(n node) *testbed.Process { return &n.Server.Process },
		"by the daemon's death": func(n node) *testbed.Process { return &n.Daemon.Process },
	} {
		t.Run(name, func(t *testing.T) {
			n := use(t)
			cues := n.newCues()
			c := n.RunPod().Start(cues.script("exec sleep 86400"))
			pid := n.pidOf(c)
			runs := func(command string) bool {
				return slices.ContainsFunc(inventory.Processes(), func(p inventory.Process) bool { return strings.Contains(p.Command, command) })
			}
			c.Sh("sleep 7101 >/dev/null 2>&1 &")
			probe := inBackground(func() error {
				return errorOf(n.Runtime.ExecSync(n.ctx(), &runtimeapi.ExecSyncRequest{
					ContainerId: c.ID, Cmd: []string{"sh", "-c", "sleep 7102 & : >/cues/printed; wait"}, Timeout: 60,
				}))
			})
			cues.awaitPrinted()
			victim(n).Kill()
			require.Error(t, probe())
			victim(n).Start()
			n.WaitReady()

			n.waitUntil("the command and its child to end", func() bool { return !runs("sleep 7102") })
			assert.True(t, runs("sleep 7101"), "the child of a command that finished lives on")
			n.requireUntouched(c, pid)
		})
	}
}

// stopCounter is an NRI plugin.
type stopCounter struct {
	joined chan struct{}
	stops  atomic.Int32
}

func (p *stopCounter) Synchronize(context.Context, []*api.PodSandbox, []*api.Container) ([]*api.ContainerUpdate, error) {
	close(p.joined)
	return nil, nil
}

func (p *stopCounter) StopPodSandbox(context.Context, *api.PodSandbox) error {
	p.stops.Add(1)
	return nil
}

func TestStopThatFailsHalfwayReachesNRIOnce(t *testing.T) {
	testbed.OnlyOn(t, testbed.Containerd, "Docker has no NRI; the contract suite asserts the refusal")
	const socket = "/run/nri-faults/nri.sock"
	for name, restart := range map[string]bool{"and is tried again": false, "and the next server finishes it": true} {
		t.Run(name, func(t *testing.T) {
			n := use(t)
			steps := n.intercept()
			steps.restartServer("--nri-socket=" + socket)
			counter := &stopCounter{}
			connect := func() {
				counter.joined = make(chan struct{})
				plugin, err := stub.New(counter, stub.WithSocketPath(socket), stub.WithPluginName("faults"), stub.WithPluginIdx("10"), stub.WithOnClose(func() {}))
				require.NoError(t, err)
				require.NoError(t, plugin.Start(t.Context()))
				t.Cleanup(plugin.Stop)
				<-counter.joined
			}
			connect()
			c := n.RunPod().Start()
			steps.set(func(s step) error {
				if strings.Contains(s.Text, c.ID) {
					return errors.New("the daemon is out of order")
				}
				return nil
			})
			require.ErrorContains(t, n.stopPod(n.ctx(), c.Pod.ID), "out of order")
			if restart {
				n.Server.Kill()
				steps.lift()
				n.Server.Start()
				connect()
			}
			steps.lift()
			c.Pod.Stop()
			c.Pod.Stop()
			c.Pod.Remove()
			assert.EqualValues(t, 1, counter.stops.Load())
		})
	}
}
