package contract

import (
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
