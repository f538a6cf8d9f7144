package migrate

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/criserver/criserver/cmd/criserver/internal/convert"
	"github.com/criserver/criserver/cmd/criserver/internal/migrate/node"
	"github.com/criserver/criserver/cmd/criserver/internal/migrate/pods"
	"github.com/criserver/criserver/internal/config"
)

// manualStep is a step for an operator. It has no commands where they depend on an unknown service manager.
type manualStep struct {
	title    string
	commands []string
}

func (p *plan) manualSteps() (steps []manualStep) {
	add := func(title string, commands ...string) { steps = append(steps, manualStep{title, commands}) }
	// embedded is set if the old server starts and stops with kubelet's program, as under k3s and RKE2.
	owner := p.kubeletProcess
	embedded := owner.PID != 0 && (p.server.process.PID == owner.PID || owner.Service != "" && p.server.process.Service == owner.Service ||
		strings.HasPrefix(config.SocketPath(p.OldEndpoint), k3sDirectory))
	name := "kubelet"
	if owner.PID != 0 {
		name = cmp.Or(owner.Service, owner.Name())
	}

	write := "Write " + list(paths(p.SettingsFiles)) + ", as shown above"
	if slices.ContainsFunc(p.converted.Files, func(file convert.File) bool { return file.Secret }) {
		write += "; copy the secrets from the old server's configuration"
	}
	add(write + ".")
	if embedded && p.From == plugin {
		// Its containerd would stop with it, and only that can free the pods' addresses.
		add(fmt.Sprintf("Freeze %s, so that it starts no pod and its containerd still answers.", name), fmt.Sprintf("kill -STOP %d", owner.PID))
	} else if !embedded {
		add("Stop "+name+", and keep it from starting, also at boot.", stopCommand(owner, "disable --now")...)
	}
	if commands := p.removalCommands(); len(commands) > 0 {
		title := "Stop and remove the pods through the old server."
		if embedded && p.From == criDockerd {
			title = "Move the static pods' manifests away and drain the node, since kubelet still runs. Then stop and remove the pods that are left."
		}
		add(title, commands...)
	}
	switch {
	case embedded:
		add("Stop "+name+", and keep it from starting, also at boot.", append(stopCommand(owner, "disable --now --no-block"), fmt.Sprintf("kill -CONT %d", owner.PID))...)
		if p.Backend == config.Containerd {
			add("It starts no containerd once it has an endpoint. Run one as a service of its own, at containerd-endpoint, with " + pluginOff + ".")
		}
	case p.From == criDockerd && len(p.OldUnits) > 0:
		add("Stop cri-dockerd for good.", "systemctl disable --now "+strings.Join(unitNames(p.OldUnits, every), " "))
	case p.From == criDockerd:
		add("Stop cri-dockerd, and keep it from starting, also at boot.", fmt.Sprintf("kill %d", p.server.process.PID))
	}
	if len(p.PluginFiles) > 0 && !embedded {
		var restart []string
		if p.ContainerdUnit != "" {
			restart = []string{"systemctl restart " + p.ContainerdUnit}
		}
		add(fmt.Sprintf("Put %s in %s, above its first section, and restart containerd.", pluginOff, p.PluginFiles[0].Path), restart...)
	}
	start := "systemctl enable --now " + strings.Join(criserverUnits, " ")
	if len(p.CriserverUnits) == 0 {
		start = "setsid -f criserver >>/var/log/criserver.log 2>&1    # or have the node's service manager run it"
	}
	add("Check the node, and start criserver. Go on once RuntimeReady is true.", "criserver check", start, "crictl --runtime-endpoint "+p.Endpoint+" info")
	add(p.endpointAdvice(name, embedded))
	var restart []string
	if owner.Service != "" {
		restart = []string{"systemctl enable --now " + owner.Service}
	}
	add("Start "+name+", and watch the pods return.", append(restart, "crictl --runtime-endpoint "+p.Endpoint+" ps")...)
	return steps
}

const pluginOff = `disabled_plugins = ["io.containerd.grpc.v1.cri"]`

func stopCommand(process node.Process, verb string) []string {
	switch {
	case process.Service != "":
		return []string{"systemctl " + verb + " " + process.Service}
	case process.PID != 0:
		return []string{fmt.Sprintf("kill %d", process.PID)}
	}
	return nil
}

// removalCommands give each container the longest of the grace periods. crictl rmp alone would give none.
func (p *plan) removalCommands() (commands []string) {
	crictl := "crictl --runtime-endpoint " + p.OldEndpoint
	stop := func(filter string, grace time.Duration) string {
		return fmt.Sprintf("%s ps --quiet%s | xargs -r -n 1 -P 0 %[1]s --timeout 2m stop --timeout %[3]d", crictl, filter, grace/time.Second)
	}
	chosen := slices.DeleteFunc(slices.Clone(p.pods), func(pod *pods.Pod) bool { return !p.stops(pod) })
	if !p.Adopt {
		longest := 30 * time.Second
		for _, pod := range chosen {
			longest = max(longest, pod.Grace())
		}
		return []string{stop("", longest), crictl + " --timeout 2m rmp --all --force"}
	}
	for _, pod := range chosen {
		for _, sandbox := range pod.Sandboxes {
			commands = append(commands, stop(" --pod "+sandbox.GetId(), pod.Grace()), crictl+" --timeout 2m rmp --force "+sandbox.GetId())
		}
	}
	return commands
}

func (p *plan) endpointAdvice(name string, embedded bool) string {
	switch {
	case embedded || p.kubelet == nil && p.kubeletProcess.PID != 0:
		return fmt.Sprintf("Give %s --container-runtime-endpoint=%s in place of any --docker, or the same key in its config.yaml under /etc/rancher.", name, p.Endpoint)
	case p.kubelet != nil && strings.HasPrefix(p.kubelet.Origin, "/"):
		return fmt.Sprintf("Set containerRuntimeEndpoint: %s in %s.", p.Endpoint, p.kubelet.Origin)
	}
	return "Give kubelet --container-runtime-endpoint=" + p.Endpoint + "."
}
