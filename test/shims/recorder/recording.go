package recorder

import (
	"bytes"
	"encoding/json"
	"io/fs"
	"net"
	"os"
	"path/filepath"

	"github.com/containerd/containerd/api/types"
	specs "github.com/opencontainers/runtime-spec/specs-go"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/criserver/criserver/internal/host/nsthread"
)

// Sandbox stands for the name of a pod's pause container.
const Sandbox = "sandbox"

// A Request is one that changes something. A signal for a process that has ended changes nothing.
type Request struct {
	Method string
	// Process is a container's name. For a command in it, the command's words follow.
	Process string
	// Detail is the rest of a short request, such as a signal or the kinds of a process's streams.
	Detail string `json:",omitempty"`
	// Connected says that the pod's network namespace had an eth0 when the request came.
	Connected bool

	Spec      *specs.Spec           `json:",omitempty"`
	Rootfs    []*types.Mount        `json:",omitempty"`
	Options   *anypb.Any            `json:",omitempty"`
	Command   *specs.Process        `json:",omitempty"`
	Resources *specs.LinuxResources `json:",omitempty"`
}

func recordingPath(podID string) string { return filepath.Join(dir, podID+".json") }

// Read returns the requests for a pod, in the order in which they came.
func Read(podID string) (requests []Request, err error) {
	encoded, err := os.ReadFile(recordingPath(podID))
	for decoder := json.NewDecoder(bytes.NewReader(encoded)); err == nil && decoder.More(); {
		requests = append(requests, Request{})
		err = decoder.Decode(&requests[len(requests)-1])
	}
	return requests, err
}

func (s *service) record(request Request) {
	_ = nsthread.InNetwork(NetworkNamespace(s.sandbox), func() error {
		_, err := net.InterfaceByName("eth0")
		request.Connected = err == nil
		return nil
	})
	file, err := os.OpenFile(recordingPath(podID(s.sandbox)), os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		panic(err)
	}
	defer file.Close()
	if err := json.NewEncoder(file).Encode(request); err != nil {
		panic(err)
	}
}

// NetworkNamespace returns the path of the network namespace that a spec joins.
func NetworkNamespace(spec *specs.Spec) string {
	for _, namespace := range spec.Linux.Namespaces {
		if namespace.Type == specs.NetworkNamespace {
			return namespace.Path
		}
	}
	return ""
}

const (
	noStream   = "none"
	fifoStream = "fifo"
)

func streamKind(path string) string {
	if path == "" {
		return noStream
	}
	if info, err := os.Stat(path); err == nil && info.Mode().Type() == fs.ModeNamedPipe {
		return fifoStream
	}
	return path
}
