package recorder

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"net"
	"os"
	"strings"
	"sync"
	"syscall"

	cgroup2 "github.com/containerd/cgroups/v3/cgroup2/stats"
	"github.com/containerd/containerd/api/events"
	shimapi "github.com/containerd/containerd/api/runtime/task/v2"
	eventsapi "github.com/containerd/containerd/api/services/ttrpc/events/v1"
	"github.com/containerd/containerd/api/types"
	"github.com/containerd/containerd/api/types/task"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/containerd/ttrpc"
	"github.com/containerd/typeurl/v2"
	specs "github.com/opencontainers/runtime-spec/specs-go"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/timestamppb"
)

// A key is a container's ID and a command's, which is empty for the container's task.
type key struct{ id, execID string }

// A service serves one pod. As in Kata's Go shim, one request runs at a time, but for waits.
type service struct {
	shimapi.TTRPCTaskService // The calls that no CRI server makes are left out.

	sandbox *specs.Spec
	// hypervisor is an idle child, whose PID is given for every process.
	hypervisor *os.Process

	mu        sync.Mutex
	processes map[key]*process
}

func (s *service) pid() uint32 { return uint32(s.hypervisor.Pid) }

func (s *service) with(id, execID string, use func(*process) error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	p := s.processes[key{id, execID}]
	if p == nil {
		return status.Errorf(codes.NotFound, "no process %s %s", id, execID)
	}
	return use(p)
}

func (s *service) Create(_ context.Context, r *shimapi.CreateTaskRequest) (*shimapi.CreateTaskResponse, error) {
	spec, err := readSpec(r.GetBundle())
	if err != nil {
		return nil, err
	}
	p, err := newProcess(cmp.Or(spec.Annotations["io.kubernetes.cri.container-name"], Sandbox), spec.Process, r.GetStdin(), r.GetStdout(), r.GetStderr())
	if err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.processes[key{id: r.GetID()}] = p
	s.record(Request{Method: "Create", Process: p.name, Detail: p.streams(r.GetTerminal()), Spec: spec, Rootfs: r.GetRootfs(), Options: r.GetOptions()})
	return &shimapi.CreateTaskResponse{Pid: s.pid()}, nil
}

func (s *service) Exec(_ context.Context, r *shimapi.ExecProcessRequest) (*emptypb.Empty, error) {
	return &emptypb.Empty{}, s.with(r.GetID(), "", func(container *process) error {
		spec := &specs.Process{}
		if err := json.Unmarshal(r.GetSpec().GetValue(), spec); err != nil {
			return err
		}
		p, err := newProcess(container.name+" "+strings.Join(spec.Args, " "), spec, r.GetStdin(), r.GetStdout(), r.GetStderr())
		if err != nil {
			return err
		}
		s.processes[key{r.GetID(), r.GetExecID()}] = p
		s.record(Request{Method: "Exec", Process: p.name, Detail: p.streams(r.GetTerminal()), Command: spec})
		return nil
	})
}

func (s *service) Start(ctx context.Context, r *shimapi.StartRequest) (*shimapi.StartResponse, error) {
	return &shimapi.StartResponse{Pid: s.pid()}, s.with(r.GetID(), r.GetExecID(), func(p *process) error {
		s.record(Request{Method: "Start", Process: p.name})
		if p.asksFor(OOMEvent) {
			if err := reportOOM(ctx, r.GetID()); err != nil {
				return err
			}
		}
		err := p.start()
		if err != nil {
			p.code = 255
			close(p.exited)
		}
		return err
	})
}

func reportOOM(ctx context.Context, id string) error {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", os.Getenv("TTRPC_ADDRESS"))
	if err != nil {
		return err
	}
	client := ttrpc.NewClient(conn)
	defer client.Close()
	event, err := typeurl.MarshalAnyToProto(&events.TaskOOM{ContainerID: id})
	if err != nil {
		return err
	}
	namespace, _ := namespaces.Namespace(ctx)
	envelope := &types.Envelope{Timestamp: timestamppb.Now(), Namespace: namespace, Topic: "/tasks/oom", Event: event}
	_, err = eventsapi.NewTTRPCEventsClient(client).Forward(ctx, &eventsapi.ForwardRequest{Envelope: envelope})
	return err
}

func (s *service) State(_ context.Context, r *shimapi.StateRequest) (*shimapi.StateResponse, error) {
	state := &shimapi.StateResponse{ID: cmp.Or(r.GetExecID(), r.GetID()), Pid: s.pid()}
	return state, s.with(r.GetID(), r.GetExecID(), func(p *process) error {
		state.Status, state.Stdin, state.Stdout, state.Stderr = task.Status(p.status.Load()), p.stdin, p.stdout, p.stderr
		state.ExitStatus, state.ExitedAt = p.exit()
		return nil
	})
}

func (s *service) Wait(_ context.Context, r *shimapi.WaitRequest) (*shimapi.WaitResponse, error) {
	var awaited *process
	if err := s.with(r.GetID(), r.GetExecID(), func(p *process) error { awaited = p; return nil }); err != nil {
		return nil, err
	}
	if awaited.waits.Add(1) == 2 {
		close(awaited.secondWait)
	}
	<-awaited.exited
	return &shimapi.WaitResponse{ExitStatus: awaited.code, ExitedAt: awaited.exitedAt}, nil
}

func (s *service) Kill(_ context.Context, r *shimapi.KillRequest) (*emptypb.Empty, error) {
	return &emptypb.Empty{}, s.with(r.GetID(), r.GetExecID(), func(p *process) error {
		if p.is(task.Status_RUNNING) {
			s.record(Request{Method: "Kill", Process: p.name, Detail: fmt.Sprintf("signal=%d all=%t", r.GetSignal(), r.GetAll())})
			p.signal(syscall.Signal(r.GetSignal()))
		}
		return nil
	})
}

// CloseIO holds up the whole pod until stdin has no writer.
func (s *service) CloseIO(_ context.Context, r *shimapi.CloseIORequest) (*emptypb.Empty, error) {
	return &emptypb.Empty{}, s.with(r.GetID(), r.GetExecID(), func(p *process) error {
		s.record(Request{Method: "CloseIO", Process: p.name})
		if p.input != nil {
			<-p.inputEnded
			_ = p.input.Close()
		}
		return nil
	})
}

func (s *service) ResizePty(_ context.Context, r *shimapi.ResizePtyRequest) (*emptypb.Empty, error) {
	return &emptypb.Empty{}, s.with(r.GetID(), r.GetExecID(), func(p *process) error {
		s.record(Request{Method: "ResizePty", Process: p.name, Detail: fmt.Sprintf("%dx%d", r.GetWidth(), r.GetHeight())})
		return nil
	})
}

func (s *service) Update(_ context.Context, r *shimapi.UpdateTaskRequest) (*emptypb.Empty, error) {
	return &emptypb.Empty{}, s.with(r.GetID(), "", func(p *process) error {
		resources := &specs.LinuxResources{}
		err := json.Unmarshal(r.GetResources().GetValue(), resources)
		s.record(Request{Method: "Update", Process: p.name, Resources: resources})
		return err
	})
}

// Stats gives the same figures for every container.
func (s *service) Stats(context.Context, *shimapi.StatsRequest) (*shimapi.StatsResponse, error) {
	figures, err := typeurl.MarshalAnyToProto(&cgroup2.Metrics{
		CPU:    &cgroup2.CPUStat{UsageUsec: 1500},
		Memory: &cgroup2.MemoryStat{Usage: 9 << 20, UsageLimit: 64 << 20, InactiveFile: 2 << 20, Anon: 5 << 20, Pgfault: 70, Pgmajfault: 3},
		Pids:   &cgroup2.PidsStat{Current: 2},
	})
	return &shimapi.StatsResponse{Stats: figures}, err
}

func (s *service) Delete(_ context.Context, r *shimapi.DeleteRequest) (*shimapi.DeleteResponse, error) {
	deleted := &shimapi.DeleteResponse{Pid: s.pid()}
	return deleted, s.with(r.GetID(), r.GetExecID(), func(p *process) error {
		if p.is(task.Status_RUNNING) {
			return status.Error(codes.FailedPrecondition, "cannot delete a running process")
		}
		s.record(Request{Method: "Delete", Process: p.name})
		delete(s.processes, key{r.GetID(), r.GetExecID()})
		deleted.ExitStatus, deleted.ExitedAt = p.exit()
		return nil
	})
}

func (s *service) Connect(context.Context, *shimapi.ConnectRequest) (*shimapi.ConnectResponse, error) {
	return &shimapi.ConnectResponse{ShimPid: uint32(os.Getpid()), TaskPid: s.pid()}, nil
}

// Shutdown ends the shim with its sandbox, without an answer.
func (s *service) Shutdown(context.Context, *shimapi.ShutdownRequest) (*emptypb.Empty, error) {
	if gone := s.with(podID(s.sandbox), "", func(*process) error { return nil }); gone != nil {
		_ = s.hypervisor.Kill()
		os.Exit(0)
	}
	return &emptypb.Empty{}, nil
}
