package rpc

import (
	"context"
	"fmt"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/criserver/criserver/internal/errclass"
)

func call(handler func() error) *status.Status {
	_, err := unary(context.Background(), nil, &grpc.UnaryServerInfo{FullMethod: "/s/M"}, func(context.Context, any) (any, error) { return nil, handler() })
	return status.Convert(err)
}

func TestErrorsGetTheirCodeAndKeepTheirText(t *testing.T) {
	for code, err := range map[codes.Code]error{
		codes.NotFound:          fmt.Errorf("mount /a: %w", errclass.NotFound.Errorf("no image")),
		codes.InvalidArgument:   errclass.Invalid.Errorf("target_id: %w", errclass.NotFound.Errorf("no container")),
		codes.Unavailable:       errclass.Unavailable.Errorf("ping: %w", context.DeadlineExceeded),
		codes.DeadlineExceeded:  fmt.Errorf("wait: %w", context.DeadlineExceeded),
		codes.ResourceExhausted: fmt.Errorf("save: %w", syscall.ENOSPC),
		codes.Unknown:           assert.AnError,
	} {
		got := call(func() error { return err })
		assert.Equal(t, code, got.Code(), err)
		assert.Equal(t, err.Error(), got.Message())
	}
	assert.Equal(t, "bad \uFFFD", call(func() error { return fmt.Errorf("bad %s", "\xff") }).Message())
}

func TestPanicFailsOnlyItsCall(t *testing.T) {
	assert.Equal(t, codes.Internal, call(func() error { panic("oops") }).Code())
}
