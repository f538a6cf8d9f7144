package streaming

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"time"

	"github.com/sirupsen/logrus"
	"k8s.io/cri-streaming/pkg/streaming/remotecommand"
	"k8s.io/streaming/pkg/httpstream/wsstream"
	utilexec "k8s.io/utils/exec"

	"github.com/criserver/criserver/internal/backend"
)

const probeInterval = time.Second

// A command is an exec or an attach. It returns the exit code.
type command func(context.Context, backend.Streams) (int, error)

// channels are the open streams of one command. Those not asked for are nil.
type channels struct {
	stdin, resize          io.Reader
	stdout, stderr, status io.Writer
	conn                   io.Closer
}

func serveCommand(client *client, request *http.Request, options remotecommand.Options, run command) {
	var open *channels
	var err error
	switch {
	case wsstream.IsWebSocketRequestWithStreamCloseProtocol(request):
		open, err = openWebSocket(client, request, options)
	case offersSPDYv4(request):
		open, err = openSPDY(client, request, options)
	default:
		remotecommand.ServeExec(client, request, olderProtocol{run, options}, "", "", "", nil, &options, noIdleTimeout, openTimeout, remotecommand.SupportedStreamingProtocols)
		return
	}
	if err != nil {
		logrus.WithError(err).Debug("a client did not open its streams")
		return
	}
	defer func() { _ = open.conn.Close() }()

	streams := backend.Streams{Stdin: open.stdin, Stdout: open.stdout, Stderr: open.stderr, TTY: options.TTY}
	if open.resize != nil {
		decoder := json.NewDecoder(open.resize)
		streams.Resize = latestSizes(func() (size backend.TerminalSize, ok bool) {
			err := decoder.Decode(&size)
			if err != nil {
				// Keep reading: all streams share one connection, and data that nobody reads blocks the others.
				_, _ = io.Copy(io.Discard, open.resize)
			}
			return size, err == nil
		})
	}
	go probe(client, open)
	code, err := run.call(client.ctx, streams)
	if encoded, err := json.Marshal(statusOf(code, err)); err == nil {
		_, _ = open.status.Write(encoded)
	}
}

// call never reports a command that was cut short as having finished.
func (run command) call(ctx context.Context, streams backend.Streams) (int, error) {
	code, err := run(ctx, streams)
	if ctx.Err() != nil {
		return 0, context.Cause(ctx)
	}
	return code, err
}

// olderProtocol runs a command for the library's protocols. An attach ends as an exec with code 0 does.
type olderProtocol struct {
	run     command
	options remotecommand.Options
}

func (p olderProtocol) ExecInContainer(ctx context.Context, _, _, _ string, _ []string, stdin io.Reader, stdout, stderr io.WriteCloser,
	tty bool, resize <-chan remotecommand.TerminalSize, _ time.Duration,
) error {
	streams := onlyRequested(p.options, backend.Streams{Stdin: stdin, Stdout: stdout, Stderr: stderr, TTY: tty})
	if resize != nil {
		streams.Resize = latestSizes(func() (backend.TerminalSize, bool) {
			size, ok := <-resize
			return backend.TerminalSize(size), ok
		})
	}
	code, err := p.run.call(ctx, streams)
	if err == nil && code != 0 {
		return utilexec.CodeExitError{Err: fmt.Errorf("exit code %d", code), Code: code}
	}
	return err
}

// onlyRequested sets to nil each stream that the request did not ask for. WebSocket supplies a dummy for those.
func onlyRequested(options remotecommand.Options, streams backend.Streams) backend.Streams {
	if !options.Stdin {
		streams.Stdin = nil
	}
	if !options.Stdout {
		streams.Stdout = nil
	}
	if !options.Stderr {
		streams.Stderr = nil
	}
	return streams
}

// latestSizes keeps only the newest size for a slow receiver, so that resizing never blocks the connection.
func latestSizes(next func() (backend.TerminalSize, bool)) <-chan backend.TerminalSize {
	sizes := make(chan backend.TerminalSize, 1)
	go func() {
		defer close(sizes)
		for size, ok := next(); ok; size, ok = next() {
			select {
			case <-sizes:
			default:
			}
			sizes <- size
		}
	}()
	return sizes
}

// probe detects a client that left while the command was not reading its input. The EOF is then queued
// behind the unread input, so no read sees it. A write does fail, so probe sends an empty message.
func probe(client *client, open *channels) {
	ticker := time.NewTicker(probeInterval)
	defer ticker.Stop()
	for {
		select {
		case <-client.ctx.Done():
			return
		case <-ticker.C:
			if client.notReading() {
				open.sendEmpty()
			}
		}
	}
}

// sendEmpty sends an empty message, on the stream where clients expect one.
func (c *channels) sendEmpty() {
	for _, stream := range []io.Writer{c.stdout, c.stderr, c.status} {
		if stream != nil {
			_, _ = stream.Write(nil)
			return
		}
	}
}

// status is the part of Kubernetes' metav1.Status that ends a command.
// Importing that type would link much of apimachinery into the server.
type status struct {
	Metadata struct{} `json:"metadata"`
	Status   string   `json:"status"`
	Message  string   `json:"message,omitempty"`
	Reason   string   `json:"reason,omitempty"`
	Details  details  `json:"details,omitzero"`
	Code     int      `json:"code,omitempty"`
}

type details struct {
	Causes []cause `json:"causes"`
}

type cause struct {
	Reason  string `json:"reason"`
	Message string `json:"message"`
}

func statusOf(code int, err error) status {
	switch {
	case err != nil:
		return status{Status: "Failure", Reason: "InternalError", Code: http.StatusInternalServerError, Message: err.Error()}
	case code != 0:
		return status{
			Status:  "Failure",
			Reason:  remotecommand.NonZeroExitCodeReason,
			Message: fmt.Sprintf("command terminated with non-zero exit code: %d", code),
			Details: details{Causes: []cause{{Reason: remotecommand.ExitCodeCauseType, Message: strconv.Itoa(code)}}},
		}
	}
	return status{Status: "Success"}
}
