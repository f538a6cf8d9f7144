// Package bench drives criserver and its peer in turn, with one client, on the same daemon build,
// runc and CNI chain. docs/performance.md gives the method.
//
//	PEER  the cri-dockerd binary to compare with on Docker
package bench

import (
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/test/dockershim"
	"github.com/criserver/criserver/test/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m) }

// A contender starts its server on a freshly started daemon, with the other server off.
type contender func(b *testing.B) *driver

func ours(b *testing.B) *driver {
	d := oursWith(b)
	d.latePause = !testbed.IsDocker()
	return d
}

func oursMinimal(b *testing.B) *driver { return oursWith(b, "--pause=minimal") }

func oursWith(b *testing.B, flags ...string) *driver {
	n := testbed.Use(b)
	n.Server.Stop()
	restartDaemons(n, testbed.DaemonConfig{})
	n.Server.Reconfigure(flags...)
	return newDriver(b, n, n.Client)
}

func peer(b *testing.B) *driver {
	n := testbed.Use(b)
	n.Server.Stop()
	socket := testbed.ContainerdSocket
	restartDaemons(n, testbed.DaemonConfig{CRIPlugin: !testbed.IsDocker()})
	if testbed.IsDocker() {
		socket = dockershim.Socket
		dockershim.StartPeer(n, os.Getenv("PEER"))
	}
	client := n.Connect(socket)
	client.WaitReady()
	return newDriver(b, n, client)
}

func restartDaemons(n *testbed.Node, containerd testbed.DaemonConfig) {
	if n.Dockerd != nil {
		n.Dockerd.Stop()
		defer n.Dockerd.Start()
	}
	n.Containerd.Reconfigure(containerd)
}

// compare measures each contender in turn. Several rounds spread a drift of the machine over both.
func compare(b *testing.B, rounds int, measure func(*driver, figures)) {
	if testbed.IsDocker() {
		require.FileExists(b, os.Getenv("PEER"), "set PEER to the absolute path of a cri-dockerd binary, or BACKEND=containerd")
	}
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
		printComparison("--pause=minimal", minimalFigures, peerFigures)
	}
}
