package faults

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/inventory"
	"github.com/criserver/criserver/test/testbed"
)

// A trial is one changing call, set up afresh.
type trial struct {
	call func() error
	// recovered runs once a killed server is back. It goes on as kubelet would, and checks the result.
	recovered func()
}

// TestServerKilledAtEveryStep makes a call again and again, and kills the server at another step each time, until none is left.
func TestServerKilledAtEveryStep(t *testing.T) {
	for _, kind := range []struct {
		name string
		// prepare runs once, and what it returns before each kill.
		prepare func(node) func() trial
	}{
		{"RunPodSandbox", runPodTrials},
		{"CreateContainer", createTrials},
		{"StartContainer", startTrials},
		{"a late pause container", latePauseTrials},
		{"UpdateContainerResources", updateTrials},
		{"StopContainer", stopTrials},
		{"RemoveContainer", removeTrials},
		{"StopPodSandbox", stopPodTrials},
		{"RemovePodSandbox", removePodTrials},
	} {
		t.Run(kind.name, func(t *testing.T) {
			n := use(t)
			steps := n.intercept()
			next := kind.prepare(n)
			for tried := map[string]bool{}; ; {
				trial := next()
				killedAt, err := steps.killAtNewStep(tried, trial.call)
				if killedAt == "" {
					require.NoError(t, err)
					require.NotEmpty(t, tried, "the call has no step")
					return
				}
				t.Log("killed", killedAt)
				n.Server.Kill() // This waits for the exit.
				n.Server.Start()
				trial.recovered()
			}
		})
	}
}

// killAtNewStep makes a call, and kills the server at the first step that is not in tried, if it meets one.
// Steps go by name, since some run side by side. Before a request that only reads, a kill is the same as after it.
func (i *interceptor) killAtNewStep(tried map[string]bool, call func() error) (killedAt string, err error) {
	var mu sync.Mutex
	seen, ended, server := map[step]int{}, false, i.n.Server.Pid()
	i.set(func(s step) error {
		mu.Lock()
		defer mu.Unlock()
		s.Text = ""
		seen[s]++
		name := fmt.Sprint(s, " #", seen[s])
		reads := strings.HasPrefix(s.Name, "GET ") || strings.HasPrefix(s.Name, "HEAD ") || strings.HasSuffix(s.Name, "/Get") || strings.HasSuffix(s.Name, "/Stat")
		if killedAt == "" && !ended && !tried[name] && (s.Done || !reads) {
			tried[name], killedAt = true, name
			_ = syscall.Kill(server, syscall.SIGKILL)
		}
		if killedAt != "" {
			return errors.New("the server is dead")
		}
		return nil
	})
	err = call()
	i.lift()
	mu.Lock()
	defer mu.Unlock()
	ended = true
	return killedAt, err
}

func runPodTrials(n node) func() trial {
	return func() trial {
		config := n.PodConfig(sharedPID, hostPort(8080))
		call := func() error { return errorOf(n.runPod(n.ctx(), config)) }
		return trial{call, func() {
			pod, err := n.runPod(n.ctx(), config)
			require.NoError(n.t, err, "the retry")
			n.waitUntil("the retry's pod to be the only one", func() bool {
				pods, _ := n.lists()
				return len(pods) == 1 && len(inventory.Leases()) == 1
			})
			assert.Equal(n.t, ready, pod.Status().GetState())
			assert.FileExists(n.t, filepath.Join(inventory.LeaseDir, pod.IP()))
			pod.Remove()
		}}
	}
}

// Each container has an image of its own, so that reading the image's accounts is among the steps.
func createTrials(n node) func() trial {
	pod, count := n.RunPod(), 0
	return func() trial {
		count++
		image := n.Registry.Push(fmt.Sprint("steps:", count), testbed.ImageSpec{Config: testbed.ImageConfig{Volumes: map[string]struct{}{"/data": {}}}}).Ref
		n.Pull(image)
		config := pod.ContainerConfig(testbed.Image(image), testbed.Command("true"))
		return trial{func() error { return errorOf(n.createContainer(n.ctx(), pod, config)) }, func() {
			c, err := n.createContainer(n.ctx(), pod, config)
			require.NoError(n.t, err, "the retry")
			n.requireListed(1, 1)
			c.Start()
			assert.Zero(n.t, c.WaitExit().GetExitCode())
			c.Remove()
		}}
	}
}

func startTrials(n node) func() trial {
	pod := n.RunPod()
	source := n.t.TempDir()
	// For mount options on Docker the server stages a mount of its own, which must still be there for the retry.
	mount := func(config *runtimeapi.ContainerConfig) {
		config.Mounts = []*runtimeapi.Mount{{HostPath: source, ContainerPath: "/input", MountOptions: []string{"noexec"}}}
	}
	require.NoError(n.t, os.WriteFile(filepath.Join(source, "file"), []byte("once\n"), 0o644))
	return func() trial {
		c := pod.Create(mount, testbed.Shell("cat /input/file; exec sleep 86400"))
		return trial{func() error { return n.startContainer(n.ctx(), c.ID) }, func() {
			// A start that did happen is refused the second time.
			err := n.startContainer(n.ctx(), c.ID)
			require.Equal(n.t, running, c.Status().GetState(), "the retry said: %v\n%v", err, c.Status())
			c.WaitOutput("\n")
			assert.Contains(n.t, c.Sh("env"), "HOSTNAME=")
			c.Stop(0)
			assert.EqualValues(n.t, killedCode, c.Status().GetExitCode())
			stdout, stderr := c.Output()
			assert.Equal(n.t, "once\n", stdout+stderr)
			c.Remove()
		}}
	}
}

// The call includes the container's start, so that no step of the pause container's can come before it.
func latePauseTrials(n node) func() trial {
	testbed.OnlyOn(n.t, testbed.Containerd, "on Docker a pod starts with its pause container")
	return func() trial {
		pod := n.RunPod(testbed.HostNetwork)
		c := pod.Create()
		call := func() error {
			err := n.startContainer(n.ctx(), c.ID)
			n.waitUntil("the pause container to run, or the server to die", func() bool {
				err = cmp.Or(err, errorOf(n.Runtime.Version(n.ctx(), &runtimeapi.VersionRequest{})))
				return err != nil || regexp.MustCompile(pod.ID+`.*RUNNING`).MatchString(n.Ctr("tasks", "list"))
			})
			return err
		}
		return trial{call, func() {
			err := n.startContainer(n.ctx(), c.ID)
			require.Equal(n.t, running, c.Status().GetState(), "the retry said: %v", err)
			pid := n.pidOf(c)
			n.waitUntil("the server to know the pause process", func() bool {
				status, err := n.Runtime.PodSandboxStatus(n.ctx(), &runtimeapi.PodSandboxStatusRequest{PodSandboxId: pod.ID, Verbose: true})
				require.NoError(n.t, err)
				var info struct{ PID int }
				require.NoError(n.t, json.Unmarshal([]byte(status.GetInfo()["info"]), &info))
				process, _ := inventory.ReadProcess(info.PID)
				return strings.HasPrefix(process.Command, "/pause")
			})
			assert.Equal(n.t, ready, pod.Status().GetState())
			n.requireUntouched(c, pid)
			pod.Remove()
		}}
	}
}

func updateTrials(n node) func() trial {
	c, limit := n.RunPod().Start(), int64(64<<20)
	require.NoError(n.t, n.limitMemory(n.ctx(), c.ID, limit))
	agree := func() bool {
		kernel := c.Sh("cat /sys/fs/cgroup/memory.max /sys/fs/cgroup/memory/memory.limit_in_bytes 2>/dev/null; true")
		return kernel == fmt.Sprintln(c.Status().GetResources().GetLinux().GetMemoryLimitInBytes())
	}
	return func() trial {
		limit += 1 << 20
		call := func() error { return n.limitMemory(n.ctx(), c.ID, limit) }
		return trial{call, func() {
			n.waitUntil("the status to agree with the kernel", agree)
			require.NoError(n.t, call())
			assert.Equal(n.t, limit, c.Status().GetResources().GetLinux().GetMemoryLimitInBytes())
			assert.True(n.t, agree())
		}}
	}
}

func stopTrials(n node) func() trial {
	pod := n.RunPod()
	return func() trial {
		c := pod.Start(testbed.Shell(`trap "echo bye; exit 3" TERM; echo up; sleep 86400 & wait`))
		c.WaitOutput("up")
		call := func() error { return n.stopContainer(n.ctx(), c.ID, 60) }
		return trial{call, func() {
			require.NoError(n.t, call())
			assert.EqualValues(n.t, 3, c.Status().GetExitCode())
			assert.Equal(n.t, "up\nbye\n", stdoutOf(c))
			c.Remove()
		}}
	}
}

func removeTrials(n node) func() trial {
	pod := n.RunPod()
	return func() trial {
		c := pod.Start()
		call := func() error { return n.removeContainer(n.ctx(), c.ID) }
		return trial{call, func() {
			require.NoError(n.t, call())
			n.requireListed(1, 0)
		}}
	}
}

func stopPodTrials(n node) func() trial {
	return func() trial {
		pod := n.RunPod(sharedPID, hostPort(8080))
		call := func() error { return n.stopPod(n.ctx(), pod.ID) }
		return trial{call, func() {
			n.requireListed(1, 0)
			require.NoError(n.t, call())
			assert.Equal(n.t, notReady, pod.Status().GetState())
			assert.Empty(n.t, inventory.Leases())
			assert.Empty(n.t, inventory.HostPortRules(n.Node))
			pod.Remove()
		}}
	}
}

// These pods are on the node's network, since stopPodTrials has been through CNI's steps.
func removePodTrials(n node) func() trial {
	return func() trial {
		pod := n.RunPod(testbed.HostNetwork)
		pod.Start()
		call := func() error { return n.removePod(n.ctx(), pod.ID) }
		return trial{call, func() {
			require.NoError(n.t, call())
			n.requireListed(0, 0)
		}}
	}
}

// A busy daemon may get to a request only after its sender's successor has looked around.
func TestRequestOfAKilledServerLandsLate(t *testing.T) {
	landLate := func(n node, steps *interceptor, name, text string, call func() error) {
		held := steps.hold(before(name, text))
		result := inBackground(call)
		held.waitCaught()
		n.Server.Kill()
		require.Error(n.t, result())
		steps.lift()
		n.Server.Start()
		landed := steps.hold(after(name, text))
		held.release()
		landed.waitCaught()
		landed.release()
	}
	t.Run("a pause container's create", func(t *testing.T) {
		n := use(t)
		steps, config := n.intercept(), n.PodConfig(sharedPID)
		landLate(n, steps, createStep(), config.GetMetadata().GetUid(), func() error { return errorOf(n.runPod(n.ctx(), config)) })
		pod, err := n.runPod(n.ctx(), config)
		require.NoError(t, err)
		assert.Equal(t, ready, pod.Status().GetState())
	})
	t.Run("a create", func(t *testing.T) {
		n := use(t)
		steps, pod := n.intercept(), n.RunPod()
		config := pod.ContainerConfig()
		landLate(n, steps, createStep(), config.GetMetadata().GetName(), func() error { return errorOf(n.createContainer(n.ctx(), pod, config)) })
		c, err := n.createContainer(n.ctx(), pod, config)
		require.NoError(t, err)
		c.Start()
		n.requireListed(1, 1)
	})
	t.Run("a start", func(t *testing.T) {
		n := use(t)
		steps, pod := n.intercept(), n.RunPod()
		c := pod.Create(testbed.Shell("echo once; exec sleep 86400"))
		landLate(n, steps, onBackend(startStep(), "Tasks/Create"), c.ID, func() error { return n.startContainer(n.ctx(), c.ID) })
		err := n.startContainer(n.ctx(), c.ID)
		require.Equal(t, running, c.Status().GetState(), "the retry said: %v", err)
		c.WaitOutput("once")
		c.Stop(0)
		assert.Equal(t, "once\n", stdoutOf(c))
	})
}
