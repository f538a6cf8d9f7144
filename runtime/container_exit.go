package runtime

import (
	"cmp"
	"context"
	"strings"
	"time"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/proto/statev1"
)

// unknownCode is the exit code of a container whose end no one saw.
const unknownCode = 255

const reasonOOMKilled = "OOMKilled"

type exit struct {
	code            int32
	reason, message string
	at              time.Time
}

// exitOf gives the reason OOMKilled to a container that failed after the kernel had killed any of its
// processes for memory, unless our own SIGKILL ended it. One that exits with 0 has got over the kill:
// kubelet would run such an init container again (isInitContainerFailed in pkg/kubelet/kuberuntime/helpers.go).
func (c *container) exitOf(state backend.State) exit {
	e := exit{code: state.ExitCode, reason: "Error", message: state.Message, at: cmp.Or(state.FinishedAt, time.Now())}
	killed, killedAt := e.code == backend.KilledCode, c.killedAt.Load()
	killedByUs := killed && killedAt != nil && !killedAt.After(e.at)
	oomKilled := c.endOOMWatch(killed && !killedByUs) || state.OOMKilled
	switch {
	case e.code == 0:
		e.reason = "Completed"
	case oomKilled && !killedByUs:
		e.reason = reasonOOMKilled
	}
	return e
}

func unknownExit(message string) exit {
	return exit{code: unknownCode, reason: "Unknown", message: message, at: time.Now()}
}

func startFailure(message string) exit {
	return exit{code: backend.StartErrorCode, reason: "StartError", message: message, at: time.Now()}
}

// recordExit reports an exit once, after the log is drained: `kubectl logs -f` stops when it sees it.
func (s *Service) recordExit(ctx context.Context, c *container, e exit) {
	c.closeOOMWatch()
	drained := c.drainLog(ctx)
	s.containers.Record(c, func(r *statev1.Container) {
		r.Phase, r.Pid, r.PendingResources, r.LogUnfinished = statev1.Container_EXITED, 0, nil, !drained
		r.ExitCode, r.Reason, r.Message = e.code, e.reason, strings.ToValidUTF8(e.message, "\uFFFD")
		r.FinishedAt = max(e.at.UnixNano(), r.GetStartedAt())
	})
	s.options.Stats.Track(c.View().GetId(), 0, c.View().GetLayerDir())
	s.announceExited(ctx, c)
	c.end()
	s.containers.CheckSoon(c) // That frees it in the daemon, which need not hold up whoever waits for the exit.
	if c.pod.View().GetPhase() == statev1.Pod_BROKEN {
		go s.checkPod(c.pod) // This may have been the last user of the pod's address.
	}
}
