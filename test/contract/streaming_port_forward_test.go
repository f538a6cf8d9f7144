package contract

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/test/testbed"
)

func streamDial(t *testing.T, address string) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(t.Context(), "tcp", address)
	if err == nil {
		t.Cleanup(func() { _ = conn.Close() })
	}
	return conn, err
}

func streamFetch(conn io.ReadWriteCloser) (string, error) {
	defer conn.Close()
	defer time.AfterFunc(testbed.Patience, func() { _ = conn.Close() }).Stop()
	// A refused connection shows in the read.
	_, _ = io.WriteString(conn, "GET / HTTP/1.0\r\n\r\n")
	reply, err := io.ReadAll(conn)
	_, body, _ := strings.Cut(string(reply), "\r\n\r\n")
	return body, err
}

func TestStreamingPortForward(t *testing.T) {
	testbed.SameOnEveryStack(t)
	t.Parallel()
	port := int32(18100)
	for name, option := range map[string]testbed.PodOption{
		"own PID":      testbed.PodPID(netPIDModes[0]),
		"shared PID":   testbed.PodPID(netPIDModes[1]),
		"host network": testbed.HostNetwork,
	} {
		port += 10
		v4, v6, closed := port, port+1, port+2
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			pod := testbed.Use(t).RunPod(option)
			pod.Start(testbed.Shell(fmt.Sprintf(`mkdir /v4 /v6; echo v4 > /v4/index.html; echo v6 > /v6/index.html
				httpd -p 127.0.0.1:%d -h /v4 && httpd -p '[::1]:%d' -h /v6 && echo listening; sleep 600`, v4, v6))).WaitOutput("listening")
			for _, protocol := range testbed.Protocols {
				for port, want := range map[int32]string{v4: "v4\n", v6: "v6\n"} {
					body, err := streamFetch(pod.PortForward(protocol, port))
					require.NoError(t, err, protocol)
					assert.Equal(t, want, body, protocol)
				}
				_, err := streamFetch(pod.PortForward(protocol, closed))
				require.ErrorContains(t, err, "connection refused", protocol)
			}
		})
	}
}

func TestStreamingWithCrictl(t *testing.T) {
	streamEach(t, func(t *testing.T, protocol testbed.Protocol) {
		n := testbed.Use(t)
		// The server answers only once its client has finished sending.
		container := n.RunPod().Start(testbed.Shell("while :; do nc -l -p 7 -e wc -c; done"))
		transport := "--transport=" + string(protocol)

		command := exec.CommandContext(streamContext(t), "crictl", "exec", transport, "--interactive", container.ID, "tr", "a-z", "A-Z")
		command.Stdin = strings.NewReader("hello")
		output, err := command.CombinedOutput()
		require.NoError(t, err, "%s", output)
		assert.Equal(t, "HELLO", string(output))

		container.Sh("until netstat -ltn | grep -q ':7 '; do sleep 0.05; done")
		var said streamOutput
		forward := exec.CommandContext(streamContext(t), "crictl", "port-forward", transport, container.Pod.ID, ":7")
		forward.Stdout, forward.Stderr = &said, &said
		require.NoError(t, forward.Start())
		defer func() { _, _ = forward.Process.Kill(), forward.Wait() }()
		said.wait(t, " -> 7")
		var address string
		_, err = fmt.Sscanf(said.String(), "Forwarding from %s", &address)
		require.NoError(t, err, said.String())

		conn, err := streamDial(t, address)
		require.NoError(t, err)
		_, err = conn.Write(make([]byte, 1<<20))
		require.NoError(t, err)
		require.NoError(t, conn.(*net.TCPConn).CloseWrite())
		count, err := io.ReadAll(conn)
		require.NoError(t, err)
		assert.Equal(t, "1048576\n", string(count), said.String())
	})
}

// streamForward runs crictl, whose client is kubectl's, and returns a function that connects through it to one of the ports.
func streamForward(t *testing.T, protocol testbed.Protocol, pod *testbed.Pod, ports ...int) func(port int) *net.TCPConn {
	args := []string{"port-forward", "--transport=" + string(protocol), pod.ID}
	for _, port := range ports {
		args = append(args, fmt.Sprint(":", port))
	}
	said := new(streamOutput)
	forward := exec.CommandContext(streamContext(t), "crictl", args...)
	forward.Stdout, forward.Stderr = said, said
	require.NoError(t, forward.Start())
	t.Cleanup(func() { _, _ = forward.Process.Kill(), forward.Wait() })
	return func(port int) *net.TCPConn {
		suffix := fmt.Sprintf(" -> %d\n", port)
		said.wait(t, suffix)
		before, _, _ := strings.Cut(said.String(), suffix)
		conn, err := streamDial(t, before[strings.LastIndex(before, " ")+1:])
		require.NoError(t, err, said.String())
		require.NoError(t, conn.SetDeadline(time.Now().Add(testbed.Patience)))
		return conn.(*net.TCPConn)
	}
}

// streamServe stands for a server in a pod on the node's network. It closes each connection after handle.
func streamServe(t *testing.T, handle func(*net.TCPConn)) (port int) {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	require.NoError(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for {
			conn, err := listener.AcceptTCP()
			if err != nil {
				return
			}
			go func() {
				handle(conn)
				_ = conn.Close()
			}()
		}
	}()
	return listener.Addr().(*net.TCPAddr).Port
}

func streamEcho(conn *net.TCPConn) { _, _ = io.Copy(conn, conn) }

func streamRequireEcho(t *testing.T, conn net.Conn) {
	t.Helper()
	_, err := io.WriteString(conn, "ping")
	require.NoError(t, err)
	_, err = io.ReadFull(conn, make([]byte, len("ping")))
	require.NoError(t, err)
}

func TestStreamingOneConnectionsEndTouchesNoOther(t *testing.T) {
	testbed.SameOnEveryStack(t)
	streamEach(t, func(t *testing.T, protocol testbed.Protocol) {
		const closed = 18199
		echo := streamServe(t, streamEcho)
		resetting := streamServe(t, func(conn *net.TCPConn) {
			_, _ = conn.Read(make([]byte, 1))
			_, _ = io.WriteString(conn, "answer")
			_ = conn.SetLinger(0)
		})
		dial := streamForward(t, protocol, testbed.Use(t).RunPod(testbed.HostNetwork), echo, resetting, closed)
		bystander := dial(echo)
		streamRequireEcho(t, bystander)

		for port, want := range map[int]string{resetting: "answer", closed: ""} {
			conn := dial(port)
			_, _ = io.WriteString(conn, "x")
			answer, _ := io.ReadAll(conn)
			assert.Equal(t, want, string(answer))
			streamRequireEcho(t, bystander)
			streamRequireEcho(t, dial(echo))
		}
	})
}

func TestStreamingAbortedDownloadCloses(t *testing.T) {
	testbed.SameOnEveryStack(t)
	streamEach(t, func(t *testing.T, protocol testbed.Protocol) {
		const downloads = 5
		ended, finish := make(chan struct{}, downloads), make(chan struct{})
		send := func(conn *net.TCPConn, until <-chan struct{}) {
			for chunk := make([]byte, 16<<10); ; {
				if _, err := conn.Write(chunk); err != nil {
					return
				}
				select {
				case <-until:
					_, _ = io.WriteString(conn, "the end")
					return
				case <-time.After(10 * time.Millisecond):
				}
			}
		}
		endless := streamServe(t, func(conn *net.TCPConn) {
			send(conn, nil)
			ended <- struct{}{}
		})
		patient := streamServe(t, func(conn *net.TCPConn) {
			_, _ = io.Copy(io.Discard, conn)
			send(conn, finish)
		})
		dial := streamForward(t, protocol, testbed.Use(t).RunPod(testbed.HostNetwork), endless, patient)

		// This download follows a half-close, and outlasts the aborted ones.
		halfClosed, whole := dial(patient), make(chan []byte, 1)
		require.NoError(t, halfClosed.CloseWrite())
		_, err := halfClosed.Read(make([]byte, 1))
		require.NoError(t, err)
		go func() {
			data, _ := io.ReadAll(halfClosed)
			whole <- data[max(len(data)-len("the end"), 0):]
		}()

		for range downloads {
			conn := dial(endless)
			_, err := io.CopyN(io.Discard, conn, 64<<10)
			require.NoError(t, errors.Join(err, conn.Close()))
		}
		testbed.Eventually(t, "the aborted downloads to close", func() error {
			if open := downloads - len(ended); open > 0 {
				return fmt.Errorf("%d are open", open)
			}
			return nil
		})
		close(finish)
		assert.Equal(t, "the end", string(<-whole))
	})
}
