// Package recorder is a containerd shim for tests. It records the requests that it gets, and answers as Kata's
// and gVisor's shims do wherever they differ from runc's. It isolates nothing: a container's command runs
// as a plain child of the shim, on the node's files.
package recorder

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"

	shimapi "github.com/containerd/containerd/api/runtime/task/v2"
	"github.com/containerd/ttrpc"
	specs "github.com/opencontainers/runtime-spec/specs-go"
)

// Type is the runtime type for which containerd runs Program.
const (
	Type    = "io.containerd.recorder.v1"
	Program = "containerd-shim-recorder-v1"
)

// dir holds each pod's socket and recording.
const dir = "/run/recorder"

// Main does what the last argument says. containerd runs a shim in a task's bundle, to start or to delete it.
func Main() error {
	switch action := os.Args[len(os.Args)-1]; action {
	case "start":
		return start()
	case "serve":
		return serve()
	case "delete":
		return nil
	default:
		return fmt.Errorf("unknown action %q", action)
	}
}

// start prints the address of the pod's shim. Only the pod's sandbox container starts one.
func start() error {
	spec, err := readSpec(".")
	if err != nil {
		return err
	}
	socket := filepath.Join(dir, podID(spec))
	if isSandbox(spec) {
		if err := launch(socket); err != nil {
			return err
		}
	}
	_, err = os.Stdout.WriteString("unix://" + socket)
	return err
}

func launch(socket string) error {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: socket})
	if err != nil {
		return err
	}
	file, err := listener.File()
	if err != nil {
		return err
	}
	shim := exec.CommandContext(context.Background(), os.Args[0], "serve")
	shim.ExtraFiles, shim.SysProcAttr = []*os.File{file}, &syscall.SysProcAttr{Setsid: true}
	return shim.Start()
}

func serve() error {
	spec, err := readSpec(".")
	if err != nil {
		return err
	}
	inherited := os.NewFile(3, "socket")
	listener, err := net.FileListener(inherited)
	if err != nil {
		return err
	}
	_ = inherited.Close()
	server, err := ttrpc.NewServer()
	if err != nil {
		return err
	}
	hypervisor := exec.CommandContext(context.Background(), "sleep", "86400")
	if err := hypervisor.Start(); err != nil {
		return err
	}
	shimapi.RegisterTTRPCTaskService(server, &service{sandbox: spec, hypervisor: hypervisor.Process, processes: map[key]*process{}})
	return server.Serve(context.Background(), listener)
}

func readSpec(bundle string) (*specs.Spec, error) {
	encoded, err := os.ReadFile(filepath.Join(bundle, "config.json"))
	if err != nil {
		return nil, err
	}
	spec := &specs.Spec{}
	return spec, json.Unmarshal(encoded, spec)
}

func podID(spec *specs.Spec) string { return spec.Annotations["io.kubernetes.cri.sandbox-id"] }

func isSandbox(spec *specs.Spec) bool {
	return spec.Annotations["io.kubernetes.cri.container-type"] == "sandbox"
}
