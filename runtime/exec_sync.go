package runtime

import (
	"context"
	"errors"
	"sync"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/rpc"
	"github.com/criserver/criserver/internal/spec/validate"
)

const (
	// maxExecOutput is shared by both streams, and leaves room for the rest of the reply.
	maxExecOutput = rpc.MaxMessageBytes - 1<<10
	// keptForOther is the least that one stream leaves the other, so that a flood does not hide an error.
	keptForOther = 1 << 20
)

// ExecSync runs a command to its end. At the timeout it is killed, with its children.
func (s *Service) ExecSync(ctx context.Context, request *runtimeapi.ExecSyncRequest) (*runtimeapi.ExecSyncResponse, error) {
	if err := validate.Command(request.GetCmd()); err != nil {
		return nil, err
	}
	c, err := s.findRunning(request.GetContainerId())
	if err != nil {
		return nil, err
	}
	timeout := seconds(request.GetTimeout())
	if timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, timeout)
		defer cancel()
	}
	var output execOutput
	var code int
	err = s.daemon.Guard(ctx, func(ctx context.Context) (err error) {
		code, err = s.exec(ctx, c, request.GetCmd(), backend.Streams{Stdout: output.stream(0), Stderr: output.stream(1)})
		return err
	})
	if err != nil && timeout > 0 && errors.Is(ctx.Err(), context.DeadlineExceeded) {
		return nil, errclass.Timeout.Errorf("the command timed out after %s, and was killed", timeout)
	}
	if err != nil {
		return nil, err
	}
	output.mu.Lock()
	defer output.mu.Unlock()
	return &runtimeapi.ExecSyncResponse{Stdout: output.kept[0], Stderr: output.kept[1], ExitCode: int32(code)}, nil
}

// execOutput keeps the start of two streams and swallows the rest, so that the command can finish.
type execOutput struct {
	mu   sync.Mutex
	kept [2][]byte
}

type execStream struct {
	output *execOutput
	index  int
}

func (o *execOutput) stream(index int) execStream { return execStream{o, index} }

func (w execStream) Write(data []byte) (int, error) {
	o := w.output
	o.mu.Lock()
	defer o.mu.Unlock()
	room := maxExecOutput - len(o.kept[w.index]) - max(len(o.kept[1-w.index]), keptForOther)
	o.kept[w.index] = append(o.kept[w.index], data[:min(len(data), max(room, 0))]...)
	return len(data), nil
}
