package containerd

import (
	"cmp"
	"fmt"

	containersapi "github.com/containerd/containerd/api/services/containers/v1"
	runcoptions "github.com/containerd/containerd/api/types/runc/options"
	runtimeoptions "github.com/containerd/containerd/api/types/runtimeoptions/v1"
	"github.com/pelletier/go-toml/v2"
	"google.golang.org/protobuf/proto"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/spec/ocispec"
)

// shimOptions returns what containerd's CRI plugin would send the shim for the same options table, which
// may be nil (GenerateRuntimeOptions in containerd's internal/cri/config). pod is nil for a probe.
func shimOptions(runtime backend.HandlerRuntime, pod *backend.Pod) (proto.Message, error) {
	table := []byte(runtime.Options)
	decode := func(options proto.Message) error {
		if err := toml.Unmarshal(table, options); err != nil {
			return fmt.Errorf("decode the options of %s: %w", runtime.Type, err)
		}
		return nil
	}
	if runtime.Type == runcShim {
		options := &runcoptions.Options{}
		err := decode(options)
		options.BinaryName = runtime.Binary
		if pod != nil {
			uids, gids := ocispec.PodMappings(pod)
			options.SystemdCgroup = pod.CgroupDriver == backend.Systemd
			options.IoUid, options.IoGid = cmp.Or(hostRoot(uids), options.IoUid), cmp.Or(hostRoot(gids), options.IoGid)
		}
		return options, err
	}
	if len(table) == 0 {
		return nil, nil
	}
	options := &runtimeoptions.Options{}
	err := decode(options)
	if options.ConfigPath == "" {
		options.ConfigBody = table
	}
	return options, err
}

// runcOptionsOf returns empty options for a container of another shim.
func runcOptionsOf(record *containersapi.Container) *runcoptions.Options {
	options := &runcoptions.Options{}
	if record.GetRuntime().GetName() == runcShim {
		_ = proto.Unmarshal(record.GetRuntime().GetOptions().GetValue(), options) // We encoded them.
	}
	return options
}
