package streaming

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"k8s.io/client-go/tools/remotecommand"
	"k8s.io/client-go/util/exec"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
)

func noise() io.Reader { return rand.NewChaCha8([32]byte{1}) }

func TestStreamsAndExitCode(t *testing.T) {
	eachOf(t, currentProtocols, func(t *testing.T, p protocol) {
		server := serve(t, func(_ context.Context, streams backend.Streams) (int, error) {
			n, err := io.Copy(streams.Stdout, streams.Stdin)
			_, _ = fmt.Fprint(streams.Stderr, n)
			return 42, err
		})
		var stdout, stderr bytes.Buffer
		options := remotecommand.StreamOptions{Stdin: strings.NewReader("hello"), Stdout: &stdout, Stderr: &stderr}
		var exit exec.CodeExitError
		require.ErrorAs(t, p.stream(t.Context(), execURL(t, server, options), options), &exit)
		assert.Equal(t, 42, exit.Code)
		assert.Equal(t, "hello", stdout.String())
		assert.Equal(t, "5", stderr.String())
	})
}

func TestOutcomesOnEveryProtocol(t *testing.T) {
	for _, protocols := range []map[string]protocol{currentProtocols, olderProtocols} {
		eachOf(t, protocols, func(t *testing.T, p protocol) {
			for want, outcome := range map[string]struct {
				code int
				err  error
			}{"": {}, "exit code 3": {code: 3}, "no such container": {err: errors.New("no such container")}} {
				server := serve(t, func(_ context.Context, streams backend.Streams) (int, error) {
					assert.Nil(t, streams.Stdin)
					assert.Nil(t, streams.Stderr)
					_, _ = io.WriteString(streams.Stdout, "out")
					return outcome.code, outcome.err
				})
				var stdout bytes.Buffer
				options := remotecommand.StreamOptions{Stdout: &stdout}
				if err := p.stream(t.Context(), execURL(t, server, options), options); want == "" {
					require.NoError(t, err)
				} else {
					require.ErrorContains(t, err, want)
				}
				assert.Equal(t, "out", stdout.String())
			}
		})
	}
}

func TestAttachWithInputOnly(t *testing.T) {
	eachOf(t, currentProtocols, func(t *testing.T, p protocol) {
		got := make(chan string, 1)
		server := serve(t, func(_ context.Context, streams backend.Streams) (int, error) {
			text, err := io.ReadAll(streams.Stdin)
			got <- string(text)
			return 0, err
		})
		response, err := server.GetAttach(&runtimeapi.AttachRequest{ContainerId: "c", Stdin: true})
		require.NoError(t, err)
		require.NoError(t, p.stream(t.Context(), response.GetUrl(), remotecommand.StreamOptions{Stdin: strings.NewReader("typed")}))
		assert.Equal(t, "typed", <-got)
	})
}

type growingTerminal struct{ width uint16 }

func (g *growingTerminal) Next() *remotecommand.TerminalSize {
	if g.width++; g.width > 500 {
		return nil
	}
	return &remotecommand.TerminalSize{Width: g.width, Height: 24}
}

func TestTheLastSizeArrives(t *testing.T) {
	for _, protocols := range []map[string]protocol{currentProtocols, olderProtocols} {
		eachOf(t, protocols, func(t *testing.T, p protocol) {
			server := serve(t, func(_ context.Context, streams backend.Streams) (int, error) {
				for size := range streams.Resize {
					if streams.TTY && size == (backend.TerminalSize{Width: 500, Height: 24}) {
						return 0, nil
					}
				}
				return 1, nil
			})
			options := remotecommand.StreamOptions{Stdout: io.Discard, Tty: true, TerminalSizeQueue: &growingTerminal{}}
			require.NoError(t, p.stream(t.Context(), execURL(t, server, options), options))
		})
	}
}

type slowWriter struct{ io.Writer }

func (w slowWriter) Write(data []byte) (int, error) {
	time.Sleep(time.Duration(len(data)) * 50 * time.Nanosecond)
	return w.Writer.Write(data)
}

// Unread input makes a plain close send a reset, which discards the output still on its way.
func TestOutputSurvivesAClientThatIsStillSending(t *testing.T) {
	const size = 16 << 20
	eachOf(t, currentProtocols, func(t *testing.T, p protocol) {
		sent, received := crc32.NewIEEE(), crc32.NewIEEE()
		done := make(chan uint32, 1)
		server := serve(t, func(_ context.Context, streams backend.Streams) (int, error) {
			_, err := io.CopyN(io.MultiWriter(streams.Stdout, sent), noise(), size)
			done <- sent.Sum32()
			return 0, err
		})
		options := remotecommand.StreamOptions{Stdin: io.LimitReader(noise(), size), Stdout: slowWriter{received}}
		require.NoError(t, p.stream(t.Context(), execURL(t, server, options), options))
		assert.Equal(t, <-done, received.Sum32())
	})
}

// hangUntilCancelled says when the command has started, and when its context has ended.
func hangUntilCancelled(t *testing.T) (server *Server, started, cancelled chan struct{}) {
	started, cancelled = make(chan struct{}), make(chan struct{})
	return serve(t, func(ctx context.Context, streams backend.Streams) (int, error) {
		_, _ = io.WriteString(streams.Stdout, "first half")
		close(started)
		<-ctx.Done()
		close(cancelled)
		return 0, nil
	}), started, cancelled
}

func TestAClientThatLeavesCancelsTheCommand(t *testing.T) {
	for _, protocols := range []map[string]protocol{currentProtocols, olderProtocols} {
		eachOf(t, protocols, func(t *testing.T, p protocol) {
			server, started, cancelled := hangUntilCancelled(t)
			ctx, leave := context.WithCancel(t.Context())
			go func() { <-started; leave() }()
			options := remotecommand.StreamOptions{Stdout: io.Discard}
			require.ErrorIs(t, p.stream(ctx, execURL(t, server, options), options), context.Canceled)
			await(t, cancelled, "the command's cancellation")
		})
	}
}

// watchedReader fires its timer once it is no longer read.
type watchedReader struct {
	io.Reader
	quiet *time.Timer
}

func (r watchedReader) Read(buffer []byte) (int, error) {
	r.quiet.Reset(500 * time.Millisecond)
	return r.Reader.Read(buffer)
}

func TestABrokenConnectionIsNoSuccessAndCancelsEvenWithInputBackedUp(t *testing.T) {
	eachOf(t, currentProtocols, func(t *testing.T, p protocol) {
		server, started, cancelled := hangUntilCancelled(t)
		input := watchedReader{noise(), time.NewTimer(patience)}
		options := remotecommand.StreamOptions{Stdin: input, Stdout: io.Discard}
		address, cut := relay(t, execURL(t, server, options))
		result := make(chan error, 1)
		go func() { result <- p.stream(t.Context(), address, options) }()
		await(t, started, "the start")
		<-input.quiet.C
		cut()
		require.Error(t, await(t, result, "the client"))
		await(t, cancelled, "the command's cancellation")
	})
}

func TestShutdownIsNoSuccess(t *testing.T) {
	for _, protocols := range []map[string]protocol{currentProtocols, olderProtocols} {
		eachOf(t, protocols, func(t *testing.T, p protocol) {
			server, started, _ := hangUntilCancelled(t)
			go func() { <-started; _ = server.Close() }()
			options := remotecommand.StreamOptions{Stdout: io.Discard}
			require.ErrorContains(t, p.stream(t.Context(), execURL(t, server, options), options), "shutting down")
		})
	}
}
