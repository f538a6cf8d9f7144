package check

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"time"

	"github.com/distribution/reference"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/config"
	"github.com/criserver/criserver/internal/errclass"
)

// answerTimeout bounds each question, so that a frozen daemon is a finding and not a hang.
const answerTimeout = 20 * time.Second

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

func (r *Report) features(facts *backend.Facts) {
	for _, lack := range facts.Lacks {
		r.add("features", Note, "", "%s", lack)
	}
}
