// Package tracing adds spans to the trace that a call arrived with. It uses no global tracer, so for a
// call that is not being traced it does nothing.
package tracing

import (
	"context"
	"strings"

	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace"
)

const scope = "github.com/criserver/criserver"

// Span begins a span under ctx's. The caller ends it, with the error of the work if there was one.
func Span(ctx context.Context, name string) (end func(error)) {
	parent := trace.SpanFromContext(ctx)
	if !parent.SpanContext().IsSampled() {
		return func(error) {}
	}
	_, span := parent.TracerProvider().Tracer(scope).Start(ctx, name)
	return func(err error) {
		if err != nil {
			// Text that is not UTF-8 would fail the export of the whole batch.
			span.SetStatus(codes.Error, strings.ToValidUTF8(err.Error(), "\uFFFD"))
		}
		span.End()
	}
}

// Without returns a context in which nothing is traced, by us or by a library.
func Without(ctx context.Context) context.Context {
	return trace.ContextWithSpanContext(ctx, trace.SpanContext{})
}

// Stages are the spans of steps that follow each other. They are for one goroutine at a time.
type Stages struct {
	begin func(name string) (end func(error))
	name  string
	end   func(error)
}

// NewStages begins the first stage under ctx's span.
func NewStages(ctx context.Context, first string) *Stages {
	return &Stages{begin: func(name string) func(error) { return Span(ctx, name) }, name: first, end: Span(ctx, first)}
}

// Next ends the current stage and begins another, unless that has the same name.
func (s *Stages) Next(name string) {
	if name != s.name {
		s.end(nil)
		s.name, s.end = name, s.begin(name)
	}
}

// End ends the last stage.
func (s *Stages) End(err error) { s.end(err) }
