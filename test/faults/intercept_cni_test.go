package faults

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"

	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/test/testbed"
)

const pluginSocket = "cni.sock"

// wrapPlugins fills dir with links to this binary, which asks the test before and after it runs the real plugin.
func (i *interceptor) wrapPlugins(dir string) {
	self, err := os.Executable()
	require.NoError(i.n.t, err)
	for _, plugin := range []string{"bridge", "host-local", "portmap"} {
		require.NoError(i.n.t, os.Symlink(self, filepath.Join(dir, plugin)))
	}
	listener := i.n.listen(filepath.Join(dir, pluginSocket))
	i.n.t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			go i.answerPlugin(conn)
		}
	}()
}

// answerPlugin replies with the hook's error, or with nothing.
func (i *interceptor) answerPlugin(conn net.Conn) {
	defer conn.Close()
	var s step
	if json.NewDecoder(conn).Decode(&s) != nil {
		return
	}
	if err := i.pass(s); err != nil {
		_, _ = io.WriteString(conn, err.Error())
	}
}

// runWrappedPlugin is the main function of those links.
func runWrappedPlugin() int {
	output, err := wrapPlugin(filepath.Split(os.Args[0]))
	if _, failed := errors.AsType[*exec.ExitError](err); err != nil && !failed {
		output = fmt.Appendf(nil, `{"code": 999, "msg": %q}`, err)
	}
	_, _ = os.Stdout.Write(output)
	if err != nil {
		return 1
	}
	return 0
}

func wrapPlugin(dir, name string) ([]byte, error) {
	config, err := io.ReadAll(os.Stdin)
	if err != nil {
		return nil, err
	}
	plugin := exec.Command(filepath.Join(testbed.CNIBinDir, name))
	plugin.Stdin, plugin.Stderr = bytes.NewReader(config), os.Stderr
	// Whatever kills the wrapper kills the plugin.
	runtime.LockOSThread()
	plugin.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}

	verb := os.Getenv("CNI_COMMAND")
	if verb != "ADD" && verb != "DEL" {
		return plugin.Output()
	}
	s := step{Name: name + " " + verb, Text: strings.Join([]string{
		os.Getenv("CNI_CONTAINERID"), os.Getenv("CNI_NETNS"), os.Getenv("CNI_IFNAME"), os.Getenv("CNI_ARGS"), string(config),
	}, "\n")}
	if err := askTest(dir, s); err != nil {
		return nil, err
	}
	output, err := plugin.Output()
	if err != nil {
		return output, err
	}
	s.Done = true
	return output, askTest(dir, s)
}

func askTest(dir string, s step) error {
	conn, err := net.Dial("unix", filepath.Join(dir, pluginSocket))
	if err != nil {
		return err
	}
	defer conn.Close()
	if err := json.NewEncoder(conn).Encode(s); err != nil {
		return err
	}
	refusal, err := io.ReadAll(conn)
	if len(refusal) > 0 {
		return errors.New(string(refusal))
	}
	return err
}
