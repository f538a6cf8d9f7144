package contract

import (
	"bytes"
	"context"
	"fmt"
	"hash/crc32"
	"io"
	"math/rand/v2"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"k8s.io/client-go/tools/remotecommand"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

// streamEach runs a test on each protocol, in parallel.
func streamEach(t *testing.T, test func(*testing.T, testbed.Protocol)) {
	t.Parallel()
	for _, protocol := range testbed.Protocols {
		t.Run(string(protocol), func(t *testing.T) {
			t.Parallel()
			test(t, protocol)
		})
	}
}

func streamContext(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), 5*testbed.Patience)
	t.Cleanup(cancel)
	return ctx
}

// streamOutput can be read while a stream writes to it.
type streamOutput struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (o *streamOutput) Write(data []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.text.Write(data)
}

func (o *streamOutput) String() string {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.text.String()
}

func (o *streamOutput) wait(t *testing.T, text string) {
	t.Helper()
	testbed.Eventually(t, fmt.Sprintf("the output %q", text), func() error {
		if got := o.String(); !strings.Contains(got, text) {
			return fmt.Errorf("got %q", got)
		}
		return nil
	})
}

type streamSizes chan *remotecommand.TerminalSize

func (s streamSizes) Next() *remotecommand.TerminalSize { return <-s }

// streamWaitGone waits until no process in the container has the text in its command line.
func streamWaitGone(t *testing.T, container *testbed.Container, text string) {
	t.Helper()
	testbed.Eventually(t, "the command to be killed", func() error {
		if left := container.Exec("pgrep", "--list-full", "--full", text); left.ExitCode != 1 {
			return fmt.Errorf("left: %s%s", left.Stdout, left.Stderr)
		}
		return nil
	})
}

func TestStreamingExec(t *testing.T) {
	streamEach(t, func(t *testing.T, protocol testbed.Protocol) {
		container, ctx := testbed.Use(t).RunPod().Start(), streamContext(t)

		t.Log("the end of stdin, both outputs and the exit code")
		var stdout, stderr bytes.Buffer
		code, err := container.StreamExec(ctx, protocol, remotecommand.StreamOptions{Stdin: strings.NewReader("a\x00\xff\r\n"), Stdout: &stdout, Stderr: &stderr},
			"sh", "-c", "cat; echo oops >&2; exit 7")
		require.NoError(t, err)
		assert.Equal(t, testbed.Result{Stdout: "a\x00\xff\r\n", Stderr: "oops\n", ExitCode: 7}, testbed.Result{Stdout: stdout.String(), Stderr: stderr.String(), ExitCode: code})

		t.Log("one stream alone")
		code, err = container.StreamExec(ctx, protocol, remotecommand.StreamOptions{Stdin: strings.NewReader("kept")}, "sh", "-c", "seq 100000; cat > /tmp/in")
		require.NoError(t, err)
		assert.Zero(t, code)
		assert.Equal(t, "kept", container.Sh("cat /tmp/in"))
		stderr.Reset()
		code, err = container.StreamExec(ctx, protocol, remotecommand.StreamOptions{Stderr: &stderr}, "sh", "-c", "cat; seq 100000; echo only >&2; kill -9 $$")
		require.NoError(t, err)
		assert.Equal(t, 137, code)
		assert.Equal(t, "only\n", stderr.String())

		t.Log("input that is empty, and input that is never read")
		for input, command := range map[io.Reader]string{strings.NewReader(""): "cat", rand.NewChaCha8([32]byte{}): "true"} {
			code, err = container.StreamExec(ctx, protocol, remotecommand.StreamOptions{Stdin: input, Stdout: io.Discard}, command)
			require.NoError(t, err)
			assert.Zero(t, code)
		}

		t.Log("a program that does not exist")
		stdout.Reset()
		code, err = container.StreamExec(ctx, protocol, remotecommand.StreamOptions{Stdout: &stdout}, "no-such-program")
		require.NoError(t, err)
		assert.Equal(t, 127, code)
		assert.Contains(t, stdout.String(), "no-such-program", "a client that asked for no stderr still learns why")

		t.Log("a client that leaves")
		var started streamOutput
		leaving, leave := context.WithCancel(ctx)
		defer leave()
		go func() {
			_, _ = container.StreamExec(leaving, protocol, remotecommand.StreamOptions{Stdout: &started}, "sh", "-c", "sleep 7001 & echo started; wait")
		}()
		started.wait(t, "started")
		leave()
		streamWaitGone(t, container, "sleep 7001")
		assert.Equal(t, runtimeapi.ContainerState_CONTAINER_RUNNING, container.Status().GetState())
	})
}

// streamTerminal resizes a terminal twice, in which streamTerminalScript runs, and then lets it end.
func streamTerminal(t *testing.T, connect func(remotecommand.StreamOptions) error) {
	var output streamOutput
	sizes, result := make(streamSizes, 2), make(chan error, 1)
	defer close(sizes)
	input, keyboard := io.Pipe()
	defer keyboard.Close()
	sizes <- &remotecommand.TerminalSize{Width: 100, Height: 30}
	go func() {
		result <- connect(remotecommand.StreamOptions{Stdin: input, Stdout: &output, Tty: true, TerminalSizeQueue: sizes})
	}()
	output.wait(t, "30 100\r\n")
	sizes <- &remotecommand.TerminalSize{Width: 132, Height: 43}
	output.wait(t, "43 132\r\n")
	_, err := io.WriteString(keyboard, "\x03")
	require.NoError(t, err)
	require.NoError(t, <-result)
	assert.Contains(t, output.String(), "interrupted\r\n")
}

const streamTerminalScript = `trap 'echo interrupted; exit 5' INT; while :; do stty size; sleep 0.1; done`

// In a shared PID namespace the command is killed only after the container has exited.
func TestStreamingExecEndsWithItsContainer(t *testing.T) {
	streamEach(t, func(t *testing.T, protocol testbed.Protocol) {
		pod, ctx := testbed.Use(t).RunPod(testbed.PodPID(runtimeapi.NamespaceMode_POD)), streamContext(t)
		for range 3 {
			container := pod.Start(testbed.Shell("until [ -e /tmp/end ]; do sleep 0.05; done"))
			var stdout streamOutput
			code, err := container.StreamExec(ctx, protocol, remotecommand.StreamOptions{Stdout: &stdout}, "sh", "-c", "echo last; touch /tmp/end; exec sleep 7005")
			require.NoError(t, ctx.Err())
			assert.Equal(t, "last\n", stdout.String())
			if testbed.IsDocker() && err != nil {
				assert.ErrorContains(t, err, "Docker has lost the command's exit code")
			} else if assert.NoError(t, err) {
				assert.Equal(t, 137, code)
			}
		}
	})
}

func TestStreamingTerminal(t *testing.T) {
	streamEach(t, func(t *testing.T, protocol testbed.Protocol) {
		container := testbed.Use(t).RunPod().Start(testbed.Shell(streamTerminalScript), func(config *runtimeapi.ContainerConfig) { config.Stdin, config.Tty = true, true })
		ctx := streamContext(t)
		streamTerminal(t, func(options remotecommand.StreamOptions) error {
			code, err := container.StreamExec(ctx, protocol, options, "sh", "-c", streamTerminalScript)
			assert.Equal(t, 5, code)
			return err
		})
		streamTerminal(t, func(options remotecommand.StreamOptions) error { return container.Attach(ctx, protocol, options) })
		assert.EqualValues(t, 5, container.WaitExit().GetExitCode())
	})
}

func TestStreamingAttach(t *testing.T) {
	streamEach(t, func(t *testing.T, protocol testbed.Protocol) {
		pod, ctx := testbed.Use(t).RunPod(), streamContext(t)

		t.Log("with stdin_once, the end of input reaches the container, and its last output the client")
		once := pod.Start(testbed.Shell("tr a-z A-Z; echo bye >&2; exit 3"), func(config *runtimeapi.ContainerConfig) { config.Stdin, config.StdinOnce = true, true })
		var stdout, stderr bytes.Buffer
		require.NoError(t, once.Attach(ctx, protocol, remotecommand.StreamOptions{Stdin: strings.NewReader("hello\n"), Stdout: &stdout, Stderr: &stderr}))
		assert.Equal(t, "HELLO\n", stdout.String())
		assert.Equal(t, "bye\n", stderr.String())
		assert.EqualValues(t, 3, once.WaitExit().GetExitCode())

		t.Log("without it, clients come and go, and see only what is new")
		shared := pod.Start(testbed.Command("cat"), func(config *runtimeapi.ContainerConfig) { config.Stdin = true })
		for _, line := range []string{"first\n", "second\n"} {
			var output streamOutput
			input, keyboard := io.Pipe()
			leaving, leave := context.WithCancel(ctx)
			left := make(chan error, 1)
			go func() {
				left <- shared.Attach(leaving, protocol, remotecommand.StreamOptions{Stdin: io.MultiReader(strings.NewReader(line), input), Stdout: &output})
			}()
			output.wait(t, line)
			leave()
			require.ErrorIs(t, <-left, context.Canceled)
			require.NoError(t, keyboard.Close())
			assert.Equal(t, line, output.String())
		}
		shared.WaitOutput("first\nsecond\n")
		assert.Equal(t, runtimeapi.ContainerState_CONTAINER_RUNNING, shared.Status().GetState())
	})
}

// streamSlowReader takes 50 MiB a second, and stops for some seconds when the command is about to end.
type streamSlowReader struct {
	io.Writer
	left  int
	owed  time.Duration
	pause time.Duration
}

func (r *streamSlowReader) Write(data []byte) (int, error) {
	if r.owed += time.Duration(len(data)) * 20 * time.Nanosecond; r.owed > 10*time.Millisecond {
		time.Sleep(r.owed)
		r.owed = 0
	}
	if r.left -= len(data); r.left < 1<<20 {
		time.Sleep(r.pause)
		r.pause = 0
	}
	return r.Writer.Write(data)
}

func TestStreamingLargeTransferArrivesWhole(t *testing.T) {
	streamEach(t, func(t *testing.T, protocol testbed.Protocol) {
		const size = 200 << 20
		container := testbed.Use(t).RunPod().Start()
		sent, received := crc32.NewIEEE(), crc32.NewIEEE()
		// The pause outlasts the interval of the client's pings.
		reader := &streamSlowReader{Writer: received, left: size, pause: 6 * time.Second}
		code, err := container.StreamExec(streamContext(t), protocol, remotecommand.StreamOptions{
			Stdin: io.TeeReader(io.LimitReader(rand.NewChaCha8([32]byte{1}), size), sent), Stdout: reader,
		}, "cat")
		require.NoError(t, err)
		assert.Zero(t, code)
		assert.Zero(t, reader.left)
		assert.Equal(t, sent.Sum32(), received.Sum32())
	})
}

func TestStreamingServer(t *testing.T) {
	netWithOwnServers(t, map[string]func(*testing.T){
		"a broken SPDY transfer is no success":      streamBrokenTransfer(testbed.SPDY),
		"a broken WebSocket transfer is no success": streamBrokenTransfer(testbed.WebSocket),
		"URLs":                       streamURLs,
		"ExecSync bounds its output": streamSyncBoundsItsOutput,
	})
}

func streamBrokenTransfer(protocol testbed.Protocol) func(*testing.T) {
	return func(t *testing.T) {
		server := netOwnServer(testbed.Use(t))
		container, ctx := server.RunPod().Start(), streamContext(t)
		for _, interrupt := range []func(){
			func() { server.Kill(); server.Start() },
			server.Restart,
			func() { container.Stop(0) },
		} {
			var output streamOutput
			succeeded := make(chan bool, 1)
			go func() {
				code, err := container.StreamExec(ctx, protocol, remotecommand.StreamOptions{Stdout: &output}, "sh", "-c", "echo first half; sleep 600")
				succeeded <- code == 0 && err == nil
			}()
			output.wait(t, "first half")
			interrupt()
			assert.False(t, <-succeeded)
		}
	}
}

func streamURLs(t *testing.T) {
	n := testbed.Use(t)
	for _, client := range []*testbed.Client{n.Client, netOwnServer(n, "--streaming-bind-addr=0.0.0.0:0").Client} {
		container := client.RunPod().Start()
		exec, err := client.Runtime.Exec(t.Context(), &runtimeapi.ExecRequest{ContainerId: container.ID, Cmd: []string{"true"}, Stdout: true})
		require.NoError(t, err)
		attach, err := client.Runtime.Attach(t.Context(), &runtimeapi.AttachRequest{ContainerId: container.ID, Stdout: true})
		require.NoError(t, err)
		forward, err := client.Runtime.PortForward(t.Context(), &runtimeapi.PortForwardRequest{PodSandboxId: container.Pod.ID})
		require.NoError(t, err)
		for _, address := range []string{exec.GetUrl(), attach.GetUrl(), forward.GetUrl()} {
			assert.Regexp(t, `^http://127\.0\.0\.1:\d+/\w+/\w{26}$`, address)
		}
		port := strings.Split(strings.Split(exec.GetUrl(), ":")[2], "/")[0]
		_, err = streamDial(t, "127.0.0.2:"+port)
		assert.Equal(t, client != n.Client, err == nil, "only a wildcard listener answers on another address: %v", err)

		options := remotecommand.StreamOptions{Stdout: io.Discard}
		require.NoError(t, testbed.Stream(t.Context(), testbed.SPDY, exec.GetUrl(), options))
		require.ErrorContains(t, testbed.Stream(t.Context(), testbed.SPDY, exec.GetUrl(), options), "used or expired")

		_, err = client.Runtime.Exec(t.Context(), &runtimeapi.ExecRequest{ContainerId: container.ID, Cmd: []string{"sh"}, Tty: true, Stderr: true})
		assert.Equal(t, codes.InvalidArgument, status.Code(err), err)
		container.Stop(0)
		_, err = client.Runtime.Exec(t.Context(), &runtimeapi.ExecRequest{ContainerId: container.ID, Cmd: []string{"true"}, Stdout: true})
		assert.Equal(t, codes.FailedPrecondition, status.Code(err), err)
	}
}
