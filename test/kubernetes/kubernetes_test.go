// Package kubernetes tests the server under a real API server and kubelet.
package kubernetes

import (
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/criserver/criserver/test/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m, testbed.Needs("kubernetes")) }

type scenarios map[string]func(*cluster)

type load struct {
	scenariosAtOnce int
	// nodeStatusEvery is also the timeout of kubelet's heartbeats.
	nodeStatusEvery time.Duration
}

// pace spares a single CPU, as of an emulated guest, which the control plane alone keeps busy.
func pace() load {
	if runtime.NumCPU() == 1 {
		return load{1, 10 * time.Second}
	}
	return load{8, 2 * time.Second}
}

// TestKubernetes shares one control plane, which is slow to start, among all scenarios.
func TestKubernetes(t *testing.T) {
	plane := startControlPlane(t)

	t.Run("Series", func(t *testing.T) { testSeries(t, plane) })
	t.Run("Default", func(t *testing.T) {
		plane.startKubelet(t)
		plane.runSideBySide(t, scenarios{
			"InitContainers":  testInitContainers,
			"Probes":          testProbes,
			"Limits":          testLimits,
			"Logs":            testLogs,
			"Exec":            testExec,
			"Attach":          testAttach,
			"PortForward":     testPortForward,
			"Delete":          testDelete,
			"Resize":          testResize,
			"DebugContainer":  testDebugContainer,
			"SharedProcesses": testSharedProcesses,
			"ImageVolume":     testImageVolume,
			"RuntimeClass":    testRuntimeClass,
			"HostPort":        testHostPort,
			"LogRotation":     testLogRotation,
			"Summary":         testSummary,
			"NetworkSummary":  testNetworkSummary,
			"Eviction":        testEviction,
		})
	})
	t.Run("Restarts", func(t *testing.T) {
		plane.startKubelet(t)
		testRestarts(plane.use(t))
	})
	t.Run("StartWithoutDaemon", func(t *testing.T) {
		kubelet := plane.startKubelet(t)
		testStartWithoutDaemon(plane.use(t), kubelet)
	})
	t.Run("Adoption", func(t *testing.T) { testAdoption(t, plane) })
	t.Run("EventedPLEG", func(t *testing.T) {
		plane.startKubelet(t, "EventedPLEG=true")
		testEventedPLEG(plane.use(t))
	})
	t.Run("StatsFromCRI", func(t *testing.T) {
		plane.startKubelet(t, "PodAndContainerStatsFromCRI=true")
		testStatsFromCRI(plane.use(t))
	})
}

// runSideBySide does without t.Parallel, which runs only one test for each core: these mostly wait for kubelet.
func (p *controlPlane) runSideBySide(t *testing.T, all scenarios) {
	slots := make(chan struct{}, pace().scenariosAtOnce)
	var running sync.WaitGroup
	for name, scenario := range all {
		running.Go(func() {
			slots <- struct{}{}
			defer func() { <-slots }()
			t.Run(name, func(t *testing.T) { scenario(p.use(t)) })
		})
	}
	running.Wait()
}
