package metrics

import (
	"context"
	"path"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/status"
)

// UnaryInterceptor counts and times calls. It belongs outermost, where it sees final status codes.
// gRPC passes only registered methods to an interceptor, so the method label is bounded.
func (m *Metrics) UnaryInterceptor() grpc.UnaryServerInterceptor {
	return func(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
		began := time.Now()
		reply, err := handler(ctx, request)
		m.callTime.WithLabelValues(path.Base(info.FullMethod)).Observe(time.Since(began).Seconds())
		m.countCall(info.FullMethod, err)
		return reply, err
	}
}

// StreamInterceptor counts streaming calls. It does not time them, as an event stream lasts for days.
func (m *Metrics) StreamInterceptor() grpc.StreamServerInterceptor {
	return func(server any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
		err := handler(server, stream)
		m.countCall(info.FullMethod, err)
		return err
	}
}

func (m *Metrics) countCall(fullMethod string, err error) {
	m.calls.WithLabelValues(path.Base(fullMethod), status.Code(err).String()).Inc()
}
