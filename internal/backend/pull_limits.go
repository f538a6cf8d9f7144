package backend

// PullLimits are for a backend that does the download itself. They hold for all pulls together.
type PullLimits struct {
	// Connections is the most requests for layers at once, and RangeSize the most that one asks for. Both are above zero.
	Connections int
	RangeSize   int64
	// Unpacks is the most layers that are unpacked at once. Zero leaves all unpacking to the daemon.
	Unpacks int
}

// DefaultPullLimits keep 32 MiB of ranges in memory.
func DefaultPullLimits() PullLimits {
	return PullLimits{Connections: 16, RangeSize: 4 << 20, Unpacks: 4}
}

// An UnpackMode says who unpacks the layers of a pull, and how.
type UnpackMode int

// The modes.
const (
	// UnpackByDaemon has the daemon unpack each layer once it is downloaded.
	UnpackByDaemon UnpackMode = iota
	// UnpackInOrder has the backend unpack one layer after another, while it arrives.
	UnpackInOrder
	// UnpackSideBySide is that with several layers at once.
	UnpackSideBySide
)
