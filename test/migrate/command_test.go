package migrate

import (
	"bufio"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
)

// progress matches the beginning of a step, such as "[3/11]" or "[back 3/9]".
var progress = regexp.MustCompile(`^\[[a-z ]*\d+/\d+\]`)

// watch runs the command, and calls onStep with each line that begins a step.
func watch(t *testing.T, onStep func(line string, process *os.Process), args ...string) (output string, err error) {
	t.Helper()
	command := exec.Command("criserver", append([]string{"migrate", "--timeout=15m"}, args...)...)
	stdout, err := command.StdoutPipe()
	require.NoError(t, err)
	command.Stderr = command.Stdout
	require.NoError(t, command.Start())
	var lines []string
	for scanner := bufio.NewScanner(stdout); scanner.Scan(); {
		if onStep != nil && progress.MatchString(scanner.Text()) {
			onStep(scanner.Text(), command.Process)
		}
		lines = append(lines, scanner.Text())
		t.Log(scanner.Text())
	}
	return strings.Join(lines, "\n"), command.Wait()
}

// migrate runs the command, which must succeed.
func migrate(t *testing.T, args ...string) string {
	t.Helper()
	output, err := watch(t, nil, args...)
	require.NoError(t, err)
	return output
}

// killAtEachStep kills each run at the first step at which none was killed before, until one runs to its end.
// After each kill it tries to start kubelet, as a configuration manager would.
func killAtEachStep(t *testing.T, args ...string) {
	t.Helper()
	var killedAt []string
	for {
		killed := false
		_, err := watch(t, func(line string, process *os.Process) {
			if step := progress.FindString(line); !killed && !slices.Contains(killedAt, step) {
				killed, killedAt = true, append(killedAt, step)
				require.NoError(t, process.Signal(syscall.SIGKILL))
			}
		}, args...)
		if !killed {
			require.NoError(t, err)
			break
		}
		t.Logf("killed; systemctl start kubelet: %v", exec.Command("systemctl", "start", "kubelet").Run())
	}
	require.NotEmpty(t, killedAt)
	t.Logf("killed at %s", killedAt)
}
