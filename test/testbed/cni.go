package testbed

import (
	"os"
	"path/filepath"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// Where the server looks for CNI plugins and configuration.
const (
	CNIBinDir  = "/usr/lib/cni"
	CNIConfDir = "/etc/cni/net.d"
)

// BridgeNetwork is the node's usual CNI configuration. Its leases are in /var/lib/cni/networks/testbed.
const BridgeNetwork = `{
  "cniVersion": "1.0.0",
  "name": "testbed",
  "plugins": [
    {
      "type": "bridge",
      "bridge": "cni0",
      "isGateway": true,
      "hairpinMode": true,
      "ipam": {"type": "host-local", "ranges": [[{"subnet": "10.88.0.0/16"}]], "routes": [{"dst": "0.0.0.0/0"}]}
    },
    {"type": "portmap", "capabilities": {"portMappings": true}}
  ]
}
`

var defaultCNI = map[string]string{"10-testbed.conflist": BridgeNetwork}

// SetCNI makes these files, by name, the whole of [CNIConfDir] until the test ends.
func (n *Node) SetCNI(files map[string]string) {
	n.t.Helper()
	n.t.Cleanup(func() { assert.NoError(n.t, writeCNI(defaultCNI)) })
	require.NoError(n.t, writeCNI(files))
}

func writeCNI(files map[string]string) error {
	if err := os.MkdirAll(CNIConfDir, 0o755); err != nil {
		return err
	}
	// Rename, and add before removing, so that the server never sees half a file or a needless gap.
	staged := filepath.Join(filepath.Dir(CNIConfDir), "staged")
	for name, content := range files {
		if err := writeFile(staged, content); err != nil {
			return err
		}
		if err := os.Rename(staged, filepath.Join(CNIConfDir, name)); err != nil {
			return err
		}
	}
	entries, err := os.ReadDir(CNIConfDir)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		if _, wanted := files[entry.Name()]; !wanted {
			if err := os.RemoveAll(filepath.Join(CNIConfDir, entry.Name())); err != nil {
				return err
			}
		}
	}
	return nil
}
