package check

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"strings"
	"time"

	"github.com/distribution/reference"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/config"
	"github.com/criserver/criserver/internal/errclass"
)

const (
	// answerTimeout bounds each question, so that a frozen daemon is a finding and not a hang.
	answerTimeout = 20 * time.Second
	namesShown    = 5
)

// daemon returns nil if the daemon does not answer.
func (r *Report) daemon(ctx context.Context, node Node) *backend.Facts {
	name, endpoint := node.Config.Backend, node.Config.DockerEndpoint
	if name == config.Containerd {
		endpoint = node.Config.ContainerdEndpoint
	}
	ctx, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	facts, err := node.Daemon.Connect(ctx)
	if err != nil {
		fix := fmt.Sprintf("Start it (systemctl start %[1]s), set %[1]s-endpoint to its socket, or choose the other backend.", name)
		if errors.Is(err, fs.ErrPermission) {
			fix = "Run this as root."
		}
		r.add("daemon", Error, fix, "%s at %s cannot be used, so its images, pods and features were not checked: %v", name, endpoint, err)
		return nil
	}
	version := facts.Version
	if name == config.Docker {
		version += " (API " + facts.APIVersion + ")"
	}
	r.ok("daemon", "%s %s at %s", name, version, endpoint)
	if facts.KeepsContainers {
		r.ok("live-restore", "pods outlive a restart of %s", name)
	} else {
		r.add("live-restore", Warning, `Set "live-restore": true in /etc/docker/daemon.json, then run systemctl reload docker.`,
			"a restart or upgrade of %s ends every pod", name)
	}
	return facts
}

func (r *Report) pauseImage(ctx context.Context, node Node) {
	const check = "pause-image"
	name := node.Config.PauseImage
	if named, err := reference.ParseDockerRef(name); err == nil {
		name = named.String()
	}
	ctx, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	_, err := node.Daemon.Image(ctx, name)
	if former := node.Config.FormerPauseImage; former != "" && errors.Is(err, errclass.NotFound) {
		if _, err := node.Daemon.Image(ctx, former); err == nil {
			r.ok(check, "%s is present, and serves until %s is pulled or loaded", former, name)
			return
		}
	}
	fix := "If this node cannot reach that registry, load the image or set pod-infra-container-image. If it needs a login, set image-credentials-file."
	switch {
	case err == nil:
		r.ok(check, "%s is present", name)
	case !errors.Is(err, errclass.NotFound):
		r.add(check, Error, "See the daemon's log.", "%s cannot be looked up: %v", name, err)
	case node.Config.Backend == config.Docker || node.Config.Pause == config.PauseAlways:
		r.add(check, Warning, fix, "%s is absent: the first pod must pull it", name)
	case node.Config.Pause == config.PauseAuto:
		r.add(check, Note, fix, "%s is absent: until it is pulled, kubelet has no pod network figures, and no pod can share its PID namespace", name)
	default:
		r.add(check, Note, fix, "%s is absent: the first pod that shares its PID namespace must pull it", name)
	}
}

func (r *Report) otherCRIPods(ctx context.Context, node Node) {
	const check = "other-cri"
	ctx, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	names, err := node.Daemon.Strangers(ctx)
	switch {
	case err != nil:
		r.add(check, Error, "See the daemon's log.", "the daemon's containers cannot be listed: %v", err)
		return
	case len(names) == 0:
		r.ok(check, "no other CRI server has running pods on %s", node.Config.Backend)
		if node.Config.Backend == config.Docker && node.exists("/var/lib/cri-dockerd") {
			r.add("migration", Note, "", "%s", changesOnLeaving(node.Config))
		}
		return
	}
	shown := strings.Join(names[:min(len(names), namesShown)], ", ")
	if len(names) > namesShown {
		shown += fmt.Sprintf(" and %d more", len(names)-namesShown)
	}
	otherSocket := "unix:///var/run/cri-dockerd.sock"
	if node.Config.Backend == config.Containerd {
		otherSocket = node.Config.ContainerdEndpoint
	}
	fix := "Stop kubelet, and remove them through their own server, which frees their addresses: crictl --runtime-endpoint " + otherSocket + " rmp --all --force"
	if node.Config.AllowOtherCRIPods {
		r.add(check, Warning, fix, "another CRI server's pods are running, as allow-other-cri-pods permits; a kubelet that owns them would start them a second time: %s", shown)
	} else {
		r.add(check, Error, fix+"\nTo run beside them on purpose, set allow-other-cri-pods.",
			"another CRI server's pods are running, and kubelet would start them a second time: %s", shown)
	}
	r.add("migration", Note, "", "%s", changesOnLeaving(node.Config))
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

func (r *Report) features(facts *backend.Facts) {
	for _, lack := range facts.Lacks {
		r.add("features", Note, "", "%s", lack)
	}
}
