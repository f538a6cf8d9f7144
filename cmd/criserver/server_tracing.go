package main

import (
	"context"
	"fmt"
	"time"

	"github.com/sirupsen/logrus"
	"go.opentelemetry.io/contrib/instrumentation/google.golang.org/grpc/otelgrpc"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracegrpc"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/sdk/resource"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"google.golang.org/grpc"
)

// flushTimeout keeps a collector that is down from holding up a restart.
const flushTimeout = 2 * time.Second

// startTracing returns the gRPC options that continue the callers' traces, or none if tracing is off.
// It does not wait for the collector.
func (s *server) startTracing(ctx context.Context) ([]grpc.ServerOption, error) {
	if s.settings.TracingEndpoint == "" {
		return nil, nil
	}
	// Plain text, as kubelet's own exporter is.
	exporter, err := otlptracegrpc.New(ctx, otlptracegrpc.WithEndpoint(s.settings.TracingEndpoint), otlptracegrpc.WithInsecure())
	if err != nil {
		return nil, fmt.Errorf("tracing-endpoint: %w", err)
	}
	otel.SetErrorHandler(otel.ErrorHandlerFunc(func(err error) { logrus.WithError(err).Warn("Spans were not sent to the tracing-endpoint") }))
	provider := sdktrace.NewTracerProvider(
		sdktrace.WithBatcher(exporter),
		// The caller decides what is sampled. Traces of our own would mostly be kubelet's polling.
		sdktrace.WithSampler(sdktrace.ParentBased(sdktrace.NeverSample())),
		sdktrace.WithResource(resource.NewSchemaless(attribute.String("service.name", "criserver"), attribute.String("service.version", buildVersion()))),
	)
	s.closers = append(s.closers, func() error {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), flushTimeout)
		defer cancel()
		return provider.Shutdown(ctx)
	})
	handler := otelgrpc.NewServerHandler(otelgrpc.WithTracerProvider(provider), otelgrpc.WithPropagators(propagation.TraceContext{}))
	return []grpc.ServerOption{grpc.StatsHandler(handler)}, nil
}
