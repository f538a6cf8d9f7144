package containerdapi

import (
	"context"
	"errors"
	"fmt"
	"testing"

	"github.com/containerd/errdefs"
	"github.com/stretchr/testify/assert"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/criserver/criserver/internal/errclass"
)

func TestFailureKeepsTheClass(t *testing.T) {
	for err, want := range map[error]codes.Code{
		status.Error(codes.NotFound, "no task"):                                codes.NotFound,
		fmt.Errorf("snapshot: %w", errdefs.ErrNotFound):                        codes.NotFound,
		fmt.Errorf("dial: %w", errdefs.ErrUnavailable):                         codes.Unavailable,
		status.Error(codes.Canceled, "grpc: the client connection is closing"): codes.Unavailable,
		status.Error(codes.Unknown, "write meta.db: no space left on device"):  codes.ResourceExhausted,
		context.DeadlineExceeded:                                               codes.DeadlineExceeded,
		errors.New("runc failed"):                                              codes.Unknown,
	} {
		wrapped := Failure("act", err)
		assert.Equal(t, want, errclass.Code(wrapped), err)
		assert.NotContains(t, wrapped.Error(), "rpc error")
	}
}
