package check

import (
	"context"
	"slices"
	"strings"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/config"
)

func (r *Report) otherCRIPods(ctx context.Context, node Node, facts *backend.Facts) {
	const check = "other-cri"
	var adoptable []string
	if node.Config.AdoptPods {
		adoptable = r.adoption(ctx, node, facts)
	}
	ctx, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	names, err := node.Daemon.Strangers(ctx)
	if err == nil {
		var beside []string
		beside, err = node.OtherDaemon(ctx)
		names = append(slices.DeleteFunc(names, func(name string) bool { return slices.Contains(adoptable, name) }), beside...)
	}
	switch {
	case err != nil:
		r.add(check, Error, "See the daemon's log.", "the daemon's containers cannot be listed: %v", err)
		return
	case len(names) == 0:
		r.ok(check, "no other CRI server has pods running that kubelet would start again")
		if node.Config.Backend == config.Docker && node.exists("/var/lib/cri-dockerd") {
			r.add("migration", Note, "", "%s", changesOnLeaving(node.Config))
		}
		return
	}
	shown := backend.NameStrangers(names)
	fix := "Run criserver migrate for a plan to move this node. By hand: stop kubelet, and stop the pods through their own server, which frees their addresses."
	if node.Config.AllowOtherCRIPods {
		r.add(check, Warning, fix, "another CRI server's pods are running, as allow-other-cri-pods permits; a kubelet that owns them would start them a second time: %s", shown)
	} else {
		r.add(check, Error, fix+"\nTo run beside them on purpose, set allow-other-cri-pods.",
			"another CRI server's pods are running, and kubelet would start them a second time: %s", shown)
	}
	r.add("migration", Note, "", "%s", changesOnLeaving(node.Config))
}

// adoption returns the names of the running containers that the server would adopt.
func (r *Report) adoption(ctx context.Context, node Node, facts *backend.Facts) (adoptable []string) {
	const check = "adoption"
	ctx, cancel := context.WithTimeout(ctx, 10*answerTimeout) // This is a question for each container.
	defer cancel()
	pods, err := node.CRIDockerd.Pods(ctx, facts, node.Adopted)
	if err != nil {
		r.add(check, Error, "See the daemon's log.", "cri-dockerd's pods cannot be read: %v", err)
		return nil
	}
	whole := 0
	for _, pod := range pods {
		if pod.Refusal == nil {
			adoptable, whole = append(adoptable, pod.Running...), whole+1
		} else {
			r.add(check, Warning, "Remove it through cri-dockerd, and kubelet will start it anew.", "pod %s cannot be adopted: %v", pod.Name, pod.Refusal)
		}
	}
	if len(pods) > 0 {
		if err := node.CRIDockerd.Stopped(ctx); err != nil {
			r.add(check, Error, "Do as this says, or run criserver migrate.", "%d pods can be adopted, but %v", whole, err)
			return adoptable
		}
	}
	r.ok(check, "%d pods of cri-dockerd are still to be adopted", whole)
	return adoptable
}

// changesOnLeaving says what differs from the server that this backend's daemon usually has.
func changesOnLeaving(settings *config.Config) string {
	hostPaths := "a missing host path is an error, unless create-missing-host-paths is set"
	if settings.CreateMissingHostPaths {
		hostPaths = "a missing host path is still created, since create-missing-host-paths is set"
	} else if trees := settings.CreateHostPathsUnder; len(trees) > 0 {
		hostPaths += " or it is under " + strings.Join(trees, ", ") + " (create-host-paths-under)"
	}
	socket := "kubelet and crictl must use the socket " + settings.Endpoint
	if settings.Backend == config.Docker {
		return "on leaving cri-dockerd:\n- " + socket + "\n- files in /var/log/pods are in CRI format, not Docker's JSON: tell the log collector\n- " + hostPaths
	}
	return "on leaving containerd's CRI plugin:\n- " + socket +
		"\n- its section of config.toml is not read: carry over runtimes, the snapshotter, the pause image and the cgroup driver\n- " + hostPaths
}
