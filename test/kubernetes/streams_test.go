package kubernetes

import (
	"bytes"
	"compress/gzip"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/test/testbed"
)

// kubectlOver runs kubectl with the input, over WebSocket or SPDY, and returns its output and exit code.
func (c *cluster) kubectlOver(protocol testbed.Protocol, input string, args ...string) testbed.Result {
	c.t.Helper()
	ctx, cancel := context.WithTimeout(c.t.Context(), testbed.Patience)
	defer cancel()
	var stdout, stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, "kubectl", args...)
	cmd.Env = append(os.Environ(), fmt.Sprint("KUBECTL_REMOTE_COMMAND_WEBSOCKETS=", protocol == testbed.WebSocket))
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(input), &stdout, &stderr
	require.NoError(c.t, cmd.Start())
	_ = cmd.Wait() // the exit code tells
	return testbed.Result{Stdout: stdout.String(), Stderr: stderr.String(), ExitCode: cmd.ProcessState.ExitCode()}
}

func testExec(c *cluster) {
	c.runPod("exec", "containers: ["+sleeper+"]")
	input := strings.Repeat("0123456789abcdef", 1<<16)
	for _, protocol := range testbed.Protocols {
		result := c.kubectlOver(protocol, input, "exec", "--stdin", "exec", "--", "sh", "-c", "cat; echo problem >&2; exit 5")
		assert.True(c.t, result.Stdout == input, "%s: %d of %d bytes came back", protocol, len(result.Stdout), len(input))
		assert.Contains(c.t, result.Stderr, "problem\n", protocol)
		assert.Equal(c.t, 5, result.ExitCode, protocol)
	}
}

func testAttach(c *cluster) {
	for _, protocol := range testbed.Protocols {
		name := "attach-" + string(protocol)
		c.runPod(name, `
restartPolicy: Never
containers: [{name: main, image: BUSYBOX, command: [sh], stdin: true, stdinOnce: true}]`)
		result := c.kubectlOver(protocol, "echo $((6 * 7))\n", "attach", "--quiet", "--stdin", name)
		assert.Zero(c.t, result.ExitCode, result.Stderr)
		// The shell ends only if the end of input reached it.
		c.waitPod(name, "end", hasEnded)
		assert.Equal(c.t, "42", c.kubectl("logs", name), protocol)
	}
}

func testPortForward(c *cluster) {
	c.runPod("port-forward", "containers: [{name: main, image: NGINX, readinessProbe: {tcpSocket: {port: 80}, periodSeconds: 1}}]")
	for i, protocol := range testbed.Protocols {
		port := strconv.Itoa(18090 + i)
		url := "http://127.0.0.1:" + port
		c.StartProcess("port-forward-"+string(protocol), c.plane.Answers(url),
			fmt.Sprint("KUBECTL_PORT_FORWARD_WEBSOCKETS=", protocol == testbed.WebSocket), "kubectl", "port-forward", "--address=127.0.0.1", "port-forward", port+":80")
		c.waitBody(url, "hello")
	}
}

func testLogs(c *cluster) {
	c.runPod("logs", `
restartPolicy: Never
containers:
- name: main
  image: BUSYBOX
  command: [sh, -c, "echo early >&2; until [ -e /tmp/go ]; do sleep 0.2; done; sleep 3; printf '%040000d\\n' 0; printf last; exit 3"]`)
	c.waitLog("logs", "main", "early\n")
	assert.Regexp(c.t, `^\d{4}-\S+ early$`, c.kubectl("logs", "--timestamps", "logs"))

	c.sh("logs", "touch /tmp/go")
	want := "early\n" + strings.Repeat("0", 40000) + "\nlast"
	assert.Equal(c.t, want, c.kubectl("logs", "--follow", "logs"), "following ends with the container, and misses nothing")
	end := firstStatus(c.waitPod("logs", "end", hasEnded)).State.Terminated
	require.NotNil(c.t, end)
	assert.EqualValues(c.t, 3, end.ExitCode)
	assert.Equal(c.t, want, c.kubectl("logs", "logs"))
}

func testLogRotation(c *cluster) {
	pod := c.runPod("rotation", `
containers:
- name: main
  image: BUSYBOX
  command: [sh, -c, "i=0; until [ -e /tmp/end ]; do seq $((i + 1)) $((i += 100)); sleep 0.1; done; echo $i >/tmp/count; mv /tmp/count /tmp/total; sleep 86400"]`)
	current := fmt.Sprintf("/var/log/pods/default_rotation_%s/main/0.log", pod.UID)
	testbed.Eventually(c.t, "two rotations", func() error {
		if rotated, _ := filepath.Glob(current + ".*.gz"); len(rotated) == 0 {
			return os.ErrNotExist // kubelet compresses a file when it rotates the next
		}
		return nil
	})
	total, err := strconv.Atoi(c.sh("rotation", "touch /tmp/end; until cat /tmp/total 2>/dev/null; do sleep 0.1; done"))
	require.NoError(c.t, err)

	// kubelet may be renaming or compressing a file at any moment, so a wrong reading is retried.
	testbed.Eventually(c.t, "the files to hold each line once", func() error {
		rotated, _ := filepath.Glob(current + ".*")
		slices.Sort(rotated)
		next := 1
		for _, file := range append(rotated, current) {
			text, err := readMaybeCompressed(file)
			if err != nil {
				return err
			}
			for line := range strings.Lines(string(text)) {
				if !strings.HasSuffix(line, fmt.Sprintf(" stdout F %d\n", next)) {
					return fmt.Errorf("%s has %q in the place of line %d", file, line, next)
				}
				next++
			}
		}
		if next-1 != total {
			return fmt.Errorf("they hold %d of %d lines", next-1, total)
		}
		return nil
	})
}

func readMaybeCompressed(path string) ([]byte, error) {
	content, err := os.ReadFile(path)
	if err != nil || !strings.HasSuffix(path, ".gz") {
		return content, err
	}
	reader, err := gzip.NewReader(bytes.NewReader(content))
	if err != nil {
		return nil, err
	}
	return io.ReadAll(reader)
}
