package containerdapi

import (
	"encoding/json"

	containersapi "github.com/containerd/containerd/api/services/containers/v1"
	"github.com/containerd/typeurl/v2"

	"github.com/criserver/criserver/internal/backend"
)

// RuntimeOf reads from a container's record what runs it. Options of a type that we do not know are left out.
func RuntimeOf(record *containersapi.Container) backend.Runtime {
	runtime := backend.Runtime{
		RuntimeType: record.GetRuntime().GetName(), Snapshotter: record.GetSnapshotter(), SnapshotKey: record.GetSnapshotKey(),
	}
	if encoded := record.GetRuntime().GetOptions(); encoded != nil {
		if options, err := typeurl.UnmarshalAny(encoded); err == nil {
			runtime.RuntimeOptions, _ = json.Marshal(options) // It has just been decoded.
		}
	}
	return runtime
}
