// Package rpc holds what every gRPC call passes through: size limits, encoding, panic recovery, and the
// mapping of errors to codes.
package rpc

import (
	"context"
	"path"
	"runtime/debug"
	"strings"
	"time"

	"github.com/sirupsen/logrus"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/criserver/criserver/internal/errclass"
)

// MaxMessageBytes is the largest request that is read, and the largest reply that kubelet reads.
const MaxMessageBytes = 16 << 20

// ServerOptions configures a CRI server. The outer interceptors see each call's final status.
func ServerOptions(outer grpc.UnaryServerInterceptor, outerStream grpc.StreamServerInterceptor) []grpc.ServerOption {
	return []grpc.ServerOption{
		grpc.MaxRecvMsgSize(MaxMessageBytes),
		grpc.ForceServerCodecV2(newListCodec()),
		grpc.ChainUnaryInterceptor(outer, unary),
		grpc.ChainStreamInterceptor(outerStream, stream),
	}
}

func unary(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (reply any, err error) {
	defer finish(info.FullMethod, time.Now(), &err)
	return handler(ctx, request)
}

func stream(server any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) (err error) {
	defer finish(info.FullMethod, time.Now(), &err)
	return handler(server, stream)
}

// finish logs a call and turns its panic or error into a status. Requests are never logged: they hold secrets.
func finish(fullMethod string, began time.Time, err *error) {
	if cause := recover(); cause != nil {
		logrus.WithField("method", path.Base(fullMethod)).Errorf("panic: %v\n%s", cause, debug.Stack())
		*err = status.Errorf(codes.Internal, "criserver has a bug, see its log: %v", cause)
		return
	}
	level := logrus.TraceLevel
	if *err != nil {
		if _, isStatus := (*err).(interface{ GRPCStatus() *status.Status }); !isStatus {
			// gRPC refuses a message that is not UTF-8, and errors quote users' text.
			*err = status.Error(errclass.Code(*err), strings.ToValidUTF8((*err).Error(), "\uFFFD"))
		}
		level = levelFor(status.Code(*err))
	}
	if logrus.IsLevelEnabled(level) {
		entry := logrus.WithFields(logrus.Fields{"method": path.Base(fullMethod), "took": time.Since(began)})
		if *err == nil {
			entry.Log(level, "Call served")
		} else {
			entry.WithError(*err).Log(level, "Call failed")
		}
	}
}

// levelFor keeps kubelet's routine failures, and its polling of an absent daemon, from flooding the log.
func levelFor(code codes.Code) logrus.Level {
	switch code {
	case codes.Unavailable, codes.NotFound, codes.Canceled:
		return logrus.DebugLevel
	default:
		return logrus.WarnLevel
	}
}
