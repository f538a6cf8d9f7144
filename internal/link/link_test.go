package link_test

import (
	"context"
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/link"
)

func TestGuardEndsWorkWhenTheDaemonGoes(t *testing.T) {
	l := link.New(backend.Traits{Name: "docker"})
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
