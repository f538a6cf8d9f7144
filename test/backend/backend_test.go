// Package backend_test runs the contract of the backend interface on the real daemons.
package backend_test

import (
	"strings"
	"testing"

	"github.com/prometheus/procfs"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/backend/backendtest"
	"github.com/criserver/criserver/internal/host"
	"github.com/criserver/criserver/runtime/containerd"
	"github.com/criserver/criserver/runtime/docker"
	"github.com/criserver/criserver/test/testbed"
)

const owner = "/the/contract"

func TestMain(m *testing.M) { testbed.Main(m) }

func TestContract(t *testing.T) {
	n := testbed.Use(t)
	n.Server.Stop() // The backend runs in this process.
	runDir := t.TempDir()
	backendtest.Run(t, backendtest.Subject{
		Owner: owner, Image: testbed.BusyboxImage, PauseImage: testbed.PauseImage,
		New: func(t *testing.T) backendtest.Backend {
			if testbed.IsDocker() {
				b, err := docker.New(docker.Options{Endpoint: testbed.DockerSocket, Owner: owner})
				require.NoError(t, err)
				return b
			}
			b, err := containerd.New(containerd.Options{Endpoint: testbed.ContainerdSocket, Owner: owner, RunDir: runDir})
			require.NoError(t, err)
			return b
		},
		Commands: countCommands,
		SetDown: func(_ *testing.T, down bool) {
			if down {
				n.Daemon.Stop()
			} else {
				n.Daemon.Start()
			}
		},
	})
}

func countCommands(t *testing.T, ref backend.Ref) (count int) {
	processes, err := procfs.AllProcs()
	require.NoError(t, err)
	for _, process := range processes {
		if args, _ := process.CmdLine(); strings.Contains(strings.Join(args, " "), backendtest.LongCommand) && host.InContainer(process.PID, ref.ID) {
			count++
		}
	}
	return count
}
