// Package bench drives criserver and its peer in turn, with one client, on the same daemon build,
// runc and CNI chain. docs/performance.md gives the method.
//
//	PEER        the cri-dockerd binary to compare with on Docker
//	PULL_FLAGS  further flags for criserver in the Pull part, to try other settings
package bench

import (
	"os"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/test/dockershim"
	"github.com/criserver/criserver/test/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m) }

const minimalPause = "--pause=minimal"

// A contender starts its server on a freshly started daemon, with the other server off.
type contender func(b *testing.B) *driver

// daemons says how a turn's daemons differ from the node's usual ones.
type daemons struct {
	containerd, dockerd testbed.DaemonConfig
}

func ours(b *testing.B) *driver { return oursOn(b, daemons{}) }

func oursMinimal(b *testing.B) *driver { return oursOn(b, daemons{}, minimalPause) }

func oursOn(b *testing.B, config daemons, flags ...string) *driver {
	n := testbed.Use(b)
	n.Server.Stop()
	restartDaemons(n, config)
	n.Server.Reconfigure(flags...)
	d := newDriver(b, n, n.Client)
	d.latePause = !testbed.IsDocker() && !slices.Contains(flags, minimalPause)
	return d
}

func peer(b *testing.B) *driver { return peerOn(b, daemons{}) }

func peerOn(b *testing.B, config daemons) *driver {
	n := testbed.Use(b)
	n.Server.Stop()
	socket := testbed.ContainerdSocket
	config.containerd.CRIPlugin = !testbed.IsDocker()
	restartDaemons(n, config)
	if testbed.IsDocker() {
		socket = dockershim.Socket
		dockershim.StartPeer(n, os.Getenv("PEER"))
	}
	client := n.Connect(socket)
	client.WaitReady()
	return newDriver(b, n, client)
}

func restartDaemons(n *testbed.Node, config daemons) {
	if n.Dockerd != nil {
		n.Dockerd.Stop()
		defer n.Dockerd.Reconfigure(config.dockerd)
	}
	n.Containerd.Reconfigure(config.containerd)
}

func requirePeer(b *testing.B) {
	if testbed.IsDocker() {
		require.FileExists(b, os.Getenv("PEER"), "set PEER to the absolute path of a cri-dockerd binary, or BACKEND=containerd")
	}
}

// compare measures each contender in turn. Several rounds spread a drift of the machine over both.
func compare(b *testing.B, rounds int, measure func(*driver, figures)) {
	requirePeer(b)
	ourFigures, minimalFigures, peerFigures := figures{}, figures{}, figures{}
	turn := func(name string, start contender, into figures) {
		require.True(b, b.Run(name, func(b *testing.B) { measure(start(b), into) }))
	}
	for range rounds {
		turn("criserver", ours, ourFigures)
		if !testbed.IsDocker() { // On Docker every pod has a pause container.
			turn("minimal", oursMinimal, minimalFigures)
		}
		turn("peer", peer, peerFigures)
	}
	printComparison("criserver", ourFigures, peerFigures)
	if len(minimalFigures) > 0 {
		printComparison(minimalPause, minimalFigures, peerFigures)
	}
}
