package backend

import (
	"encoding/json"

	specs "github.com/opencontainers/runtime-spec/specs-go"
)

// Description is the part of Describe's JSON that the core reads. The other keys are the backend's own.
type Description struct {
	Runtime
	Image string      `json:"imageName,omitempty"`
	Spec  *specs.Spec `json:"runtimeSpec,omitempty"`
	// SpecIsPartial marks a spec that was put together from the daemon's settings, and is not the one that runs.
	SpecIsPartial bool `json:"runtimeSpecIsPartial,omitempty"`
	// SpecLacksLimits is set where the daemon does not keep the spec's resources up to date.
	SpecLacksLimits bool `json:"runtimeSpecLacksLimits,omitempty"`
}

// Runtime says what runs a container, under the JSON names of containerd's CRI plugin.
type Runtime struct {
	// RuntimeType names the shim.
	RuntimeType    string          `json:"runtimeType,omitempty"`
	RuntimeOptions json.RawMessage `json:"runtimeOptions,omitempty"`
	Snapshotter    string          `json:"snapshotter,omitempty"`
	SnapshotKey    string          `json:"snapshotKey,omitempty"`
}
