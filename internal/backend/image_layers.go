package backend

import (
	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/identity"
)

// LayerUsage is what an unpacked layer takes on disk, without the layers below it. What the daemon does not count is zero.
type LayerUsage struct{ Bytes, Inodes uint64 }

// ChainIDs gives an Image's Layers from the diff IDs in its configuration.
func ChainIDs[DiffID ~string](diffIDs []DiffID) []string {
	digests := make([]digest.Digest, len(diffIDs))
	for i, diffID := range diffIDs {
		digests[i] = digest.Digest(diffID)
	}
	chainIDs := make([]string, len(diffIDs))
	for i, chainID := range identity.ChainIDs(digests) {
		chainIDs[i] = chainID.String()
	}
	return chainIDs
}
