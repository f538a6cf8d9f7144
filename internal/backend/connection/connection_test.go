package connection_test

import (
	"context"
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/backend/connection"
	"github.com/criserver/criserver/internal/errclass"
)

func TestGuardEndsWorkWhenTheDaemonGoes(t *testing.T) {
	l := connection.New(backend.Traits{Name: "docker"})
	require.ErrorIs(t, l.Guard(t.Context(), func(context.Context) error { return nil }), errclass.Unavailable)

	l.Up()
	require.NoError(t, l.Err())
	err := l.Guard(t.Context(), func(ctx context.Context) error {
		l.Down(errors.New("it froze"))
		<-ctx.Done()
		return ctx.Err()
	})
	require.ErrorIs(t, err, errclass.Unavailable)
	require.EqualError(t, err, "docker is unavailable: it froze")
}

func TestStallTurnsAwayOnlyNewCalls(t *testing.T) {
	l := connection.New(backend.Traits{Name: "docker"})
	l.Up()
	step := func(ctx context.Context) error { return ctx.Err() }
	require.NoError(t, l.Guard(t.Context(), func(ctx context.Context) error {
		l.Stall(errors.New("it is slow"))
		require.EqualError(t, l.Err(), "docker is unavailable: it is slow")
		require.ErrorIs(t, l.Guard(t.Context(), step), errclass.Unavailable)
		require.NoError(t, l.Guard(context.WithoutCancel(ctx), step), "a later step of the same call")
		l.Up()
		require.NoError(t, l.Err())
		return ctx.Err()
	}))

	err := l.Guard(t.Context(), func(ctx context.Context) error {
		l.Stall(errors.New("it is slow"))
		l.Up()
		l.Down(errors.New("it died"))
		<-ctx.Done()
		return ctx.Err()
	})
	require.EqualError(t, err, "docker is unavailable: it died")
}
