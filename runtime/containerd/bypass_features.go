package containerd

import (
	"context"
	"encoding/json"
	"os/exec"

	"github.com/opencontainers/runtime-spec/specs-go/features"
	"golang.org/x/sys/unix"
)

// runFeaturesCommand asks an OCI runtime what it offers, for containerd 1.x, whose API cannot.
// One that does not answer offers nothing.
func runFeaturesCommand(ctx context.Context, binary string) *features.Features {
	command := exec.CommandContext(ctx, binary, "features")
	// Kill the whole group: the child of a wrapper script would keep the output open, and Output would wait for it.
	command.Cancel = func() error { return unix.Kill(-command.Process.Pid, unix.SIGKILL) }
	command.SysProcAttr = &unix.SysProcAttr{Setpgid: true}
	var offered features.Features
	if output, err := command.Output(); err != nil || json.Unmarshal(output, &offered) != nil {
		return &features.Features{}
	}
	return &offered
}
