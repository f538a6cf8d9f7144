package faults

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/inventory"
	"github.com/criserver/criserver/test/testbed"
)

const (
	linesPerContainer = 200
	mostContainers    = 4
	startErrorCode    = 128
	unknownCode       = 255
)

// podModel is what should exist of one pod, given the calls that have succeeded.
type podModel struct {
	*chaos
	pod     *testbed.Pod
	ip      string
	stopped bool
	removed bool
	// mu guards containers during a step, whose parts run side by side.
	mu         sync.Mutex
	containers []*containerModel
}

type containerModel struct {
	*testbed.Container
	state runtimeapi.ContainerState
	// code is the exit code that it has or will have.
	code int32
	// quick marks a container that exits by itself.
	quick bool
	// image replaces busybox. If the command precondition fails, the container exits with 101 at once.
	image, precondition string
}

// livePod takes a pod through a random life.
func (c *chaos) livePod(random *rand.Rand, port int32) error {
	options := [][]testbed.PodOption{nil, {sharedPID}, {hostPort(port)}, {testbed.HostNetwork}}
	config := c.PodConfig(options[random.IntN(len(options))]...)
	m := &podModel{chaos: c}
	steps := []func() error{func() error { return m.runSandbox(config) }}
	// A step takes each container one call further, all at once. Some begin late, so that starts meet exits and removals.
	var rounds [][]func() error
	for range 1 + random.IntN(mostContainers) {
		container := &containerModel{state: created, code: killedCode, quick: random.IntN(2) == 0}
		if container.quick {
			container.code = random.Int32N(100)
		}
		round := random.IntN(3)
		for _, call := range []struct {
			percent int
			do      func(*containerModel) error
		}{{100, m.create}, {90, m.start}, {40, m.exec}, {30, m.resize}, {50, m.stop}, {30, m.remove}} {
			if random.IntN(100) < call.percent {
				for len(rounds) <= round {
					rounds = append(rounds, nil)
				}
				rounds[round] = append(rounds[round], func() error { return call.do(container) })
				round++
			}
		}
	}
	for _, calls := range rounds {
		steps = append(steps, func() error {
			var group errgroup.Group
			for _, call := range calls {
				group.Go(call)
			}
			return group.Wait()
		})
	}
	if random.IntN(4) > 0 {
		steps = append(steps, m.stopPod)
	}
	for i, step := range append(steps, m.removePod) {
		err := step()
		if err == nil {
			err = m.compare()
		}
		if err != nil {
			return fmt.Errorf("%s, step %d: %w", config.GetMetadata().GetName(), i, err)
		}
		c.steps.Add(1)
	}
	return nil
}

func (m *podModel) runSandbox(config *runtimeapi.PodSandboxConfig) error {
	err := m.insist("RunPodSandbox", func(ctx context.Context) (err error) {
		if m.pod, err = m.runPod(ctx, config); err == nil {
			m.ids.Store(m.pod.ID, nil)
		}
		return err
	})
	if err != nil || config.GetLinux().GetSecurityContext().GetNamespaceOptions().GetNetwork() == runtimeapi.NamespaceMode_NODE {
		return err
	}
	return m.insist("PodSandboxStatus", func(ctx context.Context) error {
		reply, err := m.Runtime.PodSandboxStatus(ctx, &runtimeapi.PodSandboxStatusRequest{PodSandboxId: m.pod.ID})
		if m.ip = reply.GetStatus().GetNetwork().GetIp(); err == nil && m.ip == "" {
			return fmt.Errorf("the pod has no address: %v", reply)
		}
		return err
	})
}

func (m *podModel) create(c *containerModel) error {
	script := fmt.Sprintf("%slines 1 %d; exec sleep 86400", linesFunction, linesPerContainer)
	if c.quick {
		script = fmt.Sprintf("%slines 1 %d; exit %d", linesFunction, linesPerContainer, c.code)
	}
	if c.precondition != "" {
		script = c.precondition + " || exit 101\n" + script
	}
	config := m.pod.ContainerConfig(testbed.Shell(script), testbed.Image(cmp.Or(c.image, testbed.BusyboxImage)))
	m.mu.Lock()
	m.containers = append(m.containers, c)
	m.mu.Unlock()
	return m.insist("CreateContainer", func(ctx context.Context) (err error) {
		if c.Container, err = m.createContainer(ctx, m.pod, config); err == nil {
			m.ids.Store(c.ID, nil)
		}
		return err
	})
}

func (m *podModel) status(c *containerModel) (status *runtimeapi.ContainerStatus, err error) {
	err = m.insist("ContainerStatus", func(ctx context.Context) error {
		status, err = m.containerStatus(ctx, c.ID)
		return err
	})
	return status, err
}

func (m *podModel) start(c *containerModel) error {
	disturbed, daemonDied := disturbedSince(&m.epoch), disturbedSince(&m.daemonEpoch)
	mayLoseExit := m.exitAtRisk()
	err := m.insist("StartContainer", func(ctx context.Context) error {
		err := m.startContainer(ctx, c.ID)
		if err != nil && disturbed() {
			// An earlier try may have started it.
			if status, unknown := m.containerStatus(ctx, c.ID); unknown == nil && status.GetState() != created {
				return nil
			}
		}
		return err
	})
	if err != nil {
		return err
	}
	var status *runtimeapi.ContainerStatus
	for deadline := time.Now().Add(testbed.Patience); ; time.Sleep(20 * time.Millisecond) {
		if status, err = m.status(c); err != nil {
			return err
		}
		if status.GetState() == exited || status.GetState() == running && !c.quick {
			break
		}
		if time.Now().After(deadline) {
			return fmt.Errorf("it neither runs nor ends: %v", status)
		}
	}

	c.state = status.GetState()
	switch code := status.GetExitCode(); {
	case c.state == running:
		return nil
	case c.quick && code == c.code:
		return m.checkLog(c, daemonDied())
	case daemonDied() && (code == startErrorCode || code == unknownCode && c.diedInRunc()):
		m.failedStarts.Add(1)
	case isLostExit(code) && mayLoseExit():
		m.lostExits.add(&m.doubleKills)
	default:
		return fmt.Errorf("the container should run, or exit with %d: %v", c.code, status)
	}
	c.code = status.GetExitCode()
	return nil
}

// diedInRunc reports whether runc's init ended before it ran the command. A shim kills `runc start` when its
// daemon dies, and if that has just opened their FIFO, the init's write to it fails.
func (c *containerModel) diedInRunc() bool {
	stdout, stderr := c.Output()
	return stdout == "" && strings.Contains(stderr, "exec fifo") && strings.Contains(stderr, "broken pipe")
}

// checkLog counts, against a ceiling, a log that lacks what the container printed as dockerd died.
func (m *podModel) checkLog(c *containerModel, daemonDied bool) error {
	output := stdoutOf(c.Container)
	err := numbered(output, linesPerContainer)
	if err == nil || !testbed.IsDocker() || !daemonDied {
		return err
	}
	m.cutLogs.add(&m.daemonKills)
	if err := logHolds(output, linesPerContainer, linesPerContainer); !errors.Is(err, errLinesMissing) {
		return err
	}
	return nil
}

func (m *podModel) exec(c *containerModel) error {
	if c.state != running {
		return nil
	}
	var reply *runtimeapi.ExecSyncResponse
	disturbed := disturbedSince(&m.daemonEpoch)
	err := m.insist("ExecSync", func(ctx context.Context) (err error) {
		reply, err = m.Runtime.ExecSync(ctx, &runtimeapi.ExecSyncRequest{ContainerId: c.ID, Cmd: []string{"sh", "-c", "echo here; exit 3"}})
		return err
	})
	if err == nil && (reply.GetExitCode() != 3 || string(reply.GetStdout()) != "here\n") {
		return fmt.Errorf("the command gave %v (the daemon died: %t)", reply, disturbed())
	}
	return err
}

func (m *podModel) resize(c *containerModel) error {
	const limit = 96 << 20
	if c.state == exited {
		return nil
	}
	if err := m.insist("UpdateContainerResources", func(ctx context.Context) error { return m.limitMemory(ctx, c.ID, limit) }); err != nil {
		return err
	}
	status, err := m.status(c)
	if err == nil && status.GetResources().GetLinux().GetMemoryLimitInBytes() != limit {
		return fmt.Errorf("the new limit does not show: %v", status)
	}
	return err
}

func (m *podModel) stop(c *containerModel) error {
	return m.ending("StopContainer", []*containerModel{c}, func(ctx context.Context) error { return m.stopContainer(ctx, c.ID, 0) })
}

func (m *podModel) stopPod() error {
	m.stopped = true
	return m.ending("StopPodSandbox", m.containers, func(ctx context.Context) error { return m.node.stopPod(ctx, m.pod.ID) })
}

// ending makes a call that kills those of the containers that run.
func (m *podModel) ending(what string, containers []*containerModel, call func(context.Context) error) error {
	mayLoseExit := m.exitAtRisk()
	if err := m.insist(what, call); err != nil {
		return err
	}
	for _, c := range containers {
		if c.state != running {
			continue
		}
		status, err := m.status(c)
		if err != nil {
			return err
		}
		c.state = exited
		if isLostExit(status.GetExitCode()) && mayLoseExit() {
			m.lostExits.add(&m.doubleKills)
			c.code = status.GetExitCode()
		}
	}
	return nil
}

func (m *podModel) remove(c *containerModel) error {
	m.mu.Lock()
	m.containers = slices.DeleteFunc(m.containers, func(other *containerModel) bool { return other == c })
	m.mu.Unlock()
	return m.insist("RemoveContainer", func(ctx context.Context) error { return m.removeContainer(ctx, c.ID) })
}

func (m *podModel) removePod() error {
	m.stopped, m.removed, m.containers = true, true, nil
	return m.insist("RemovePodSandbox", func(ctx context.Context) error { return m.node.removePod(ctx, m.pod.ID) })
}

// compare checks the lists, the statuses and the pod's lease against the model.
func (m *podModel) compare() error {
	var pods []*runtimeapi.PodSandbox
	var containers []*runtimeapi.Container
	err := m.insist("the lists", func(ctx context.Context) (err error) {
		pods, containers, err = m.tryLists(ctx, map[string]string{uidLabel: m.pod.Config.GetMetadata().GetUid()})
		return err
	})
	if err != nil {
		return err
	}
	// An attempt that could not be undone at once is listed, as not ready, until it has been.
	pods = slices.DeleteFunc(pods, func(pod *runtimeapi.PodSandbox) bool { return pod.GetId() != m.pod.ID && pod.GetState() == notReady })
	if m.removed && len(pods) > 0 || !m.removed && (len(pods) != 1 || pods[0].GetId() != m.pod.ID || (pods[0].GetState() == notReady) != m.stopped) {
		return fmt.Errorf("pod %s (stopped %t, removed %t) is listed as %v", m.pod.ID, m.stopped, m.removed, pods)
	}
	if len(containers) != len(m.containers) {
		return fmt.Errorf("%d containers should be listed: %v", len(m.containers), containers)
	}
	for _, c := range m.containers {
		status, err := m.status(c)
		if err != nil {
			return err
		}
		listed := findByID(containers, c.ID)
		if listed == nil || listed.GetState() != c.state || status.GetState() != c.state || c.state == exited && status.GetExitCode() != c.code {
			return fmt.Errorf("the container should be %s (code %d), and is listed as %s with the status %v", c.state, c.code, listed.GetState(), status)
		}
	}
	return m.compareLease()
}

func (m *podModel) compareLease() error {
	if m.ip == "" {
		return nil
	}
	holder, err := os.ReadFile(filepath.Join(inventory.LeaseDir, m.ip))
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		return err
	}
	if held := strings.HasPrefix(string(holder), m.pod.ID); held == m.stopped {
		return fmt.Errorf("pod %s (stopped %t) has the address %s, whose lease says %q", m.pod.ID, m.stopped, m.ip, holder)
	}
	return nil
}

// exitAtRisk returns a function that tells whether an exit since now may be unknown. Either of the server and
// the daemon alone keeps it.
func (c *chaos) exitAtRisk() func() bool { return disturbedSince(&c.doubleEpoch) }

// isLostExit knows what a daemon reports for an exit that it has lost. Docker 20.10 may say 0.
func isLostExit(code int32) bool {
	return code == unknownCode || code == 0 && testbed.IsDocker() && !testbed.IsLatest()
}
