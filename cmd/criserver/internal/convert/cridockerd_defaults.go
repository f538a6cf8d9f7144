package convert

import (
	"context"
	"fmt"
	"os/exec"
	"regexp"
)

// usageLine matches, in cri-dockerd's help, the two flags whose defaults have changed between its releases.
var usageLine = regexp.MustCompile(`(?m)^\s*(--(?:pod-infra-container-image|network-plugin)) string\b.*?(?:\(default "([^"]*)"\))?\s*$`)

// CRIDockerdDefaults returns the defaults of the node's own cri-dockerd, as flags to put before those for FromCRIDockerd.
// An older release has another pause image, which may be the only one on a node that reaches no registry.
func CRIDockerdDefaults(ctx context.Context, binary string) ([]string, error) {
	help, err := exec.CommandContext(ctx, binary, "--help").CombinedOutput()
	if err != nil {
		return nil, fmt.Errorf("read cri-dockerd's defaults with `%s --help`: %w", binary, err)
	}
	var args []string
	for _, match := range usageLine.FindAllStringSubmatch(string(help), -1) {
		args = append(args, match[1]+"="+match[2])
	}
	return args, nil
}
