package kubelet

import (
	"context"
	"fmt"
	"net/http"
	"path/filepath"
	"strings"

	"github.com/criserver/criserver/cmd/criserver/internal/migrate/node"
)

// PodPaths returns what kubelet keeps for a pod, and so tells whether it still wants that pod without a login to its
// API. It removes the directory when the pod is deleted, and the cgroup also when the pod has finished for good.
// Either is "" if it does not exist.
func PodPaths(files node.Files, kubeletDir, uid string) (directory, cgroup string) {
	first := func(pattern ...string) string {
		// The only error is a malformed pattern, which matches nothing.
		if matches, _ := files.Glob(filepath.Join(pattern...)); len(matches) > 0 {
			return matches[0]
		}
		return ""
	}
	// The systemd driver writes the UID's dashes as underscores. A guaranteed pod has no level for its class.
	name := "*pod" + strings.ReplaceAll(uid, "-", "?") + "*"
	for _, hierarchy := range []string{"/sys/fs/cgroup", "/sys/fs/cgroup/memory"} {
		for _, parent := range []string{"*kubepods*", "*kubepods*/*", "*/*kubepods*", "*/*kubepods*/*"} {
			if cgroup == "" {
				cgroup = first(hierarchy, parent, name)
			}
		}
	}
	return first(kubeletDir, "pods", uid), cgroup
}

// Healthy asks kubelet's health port, which opens only once kubelet has reached its CRI server.
func Healthy(ctx context.Context, address string) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+address+"/healthz", nil)
	if err != nil {
		return err
	}
	// The default transport would use the environment's proxy.
	response, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return fmt.Errorf("%s answers %s", request.URL, response.Status)
	}
	return nil
}
