package migrate

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/criserver/criserver/cmd/criserver/internal/convert"
	"github.com/criserver/criserver/cmd/criserver/internal/migrate/node"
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
		title := "Stop and remove the pods through the old server, and those on the node's network last."
		if embedded && p.From == criDockerd {
			title = "Move the static pods' manifests away and drain the node, since kubelet still runs. Then stop and remove the pods that are left."
		}
		add(title, commands...)
	}
	switch {
	case embedded:
		add("Stop "+name+", and keep it from starting, also at boot.", append(stopCommand(owner, "disable --now --no-block"), fmt.Sprintf("kill -CONT %d", owner.PID))...)
		if p.From == plugin && p.Backend == config.Containerd {
			add("It starts no containerd once it has an endpoint. Run one as a service of its own, at containerd-endpoint, " +
				"with its CRI plugin off, as docs/migration-settings.md says.")
		}
	case p.From == criDockerd && len(p.OldUnits) > 0:
		add("Stop cri-dockerd for good.", "systemctl disable --now "+strings.Join(unitNames(p.OldUnits, every), " "))
	case p.From == criDockerd:
		add("Stop cri-dockerd, and keep it from starting, also at boot.", fmt.Sprintf("kill %d", p.server.process.PID))
	}
	if len(p.PluginFiles) > 0 && (!embedded || p.From == criDockerd) {
		for _, file := range p.PluginFiles {
			add("Turn the CRI plugin off in "+file.Path+", with these edits in this order.", lineEdits(file)...)
		}
		var restart []string
		if p.ContainerdUnit != "" {
			restart = []string{"systemctl restart " + p.ContainerdUnit}
		}
		add("Restart containerd.", restart...)
	}
	start := "systemctl enable --now " + strings.Join(criserverUnits, " ")
	if len(p.CriserverUnits) == 0 {
		start = "setsid -f criserver >>/var/log/criserver.log 2>&1    # or have the node's service manager run it"
	}
	add("Check the node, and start criserver. Go on once RuntimeReady is true.", "criserver check", start, "crictl --runtime-endpoint "+p.Endpoint+" info")
	add(p.endpointAdvice(name, embedded))
	if p.kubelet != nil && node.SameSocket(p.kubelet.ImageEndpoint, p.OldEndpoint) {
		add("Give kubelet's image service the same endpoint, in " + p.kubelet.ImageOrigin + ".")
	}
	var restart []string
	if owner.Service != "" {
		restart = []string{"systemctl enable --now " + owner.Service}
	}
	add("Start "+name+", and watch the pods return.", append(restart, "crictl --runtime-endpoint "+p.Endpoint+" ps")...)
	return steps
}

// lineEdits describes a change that adds and rewrites lines, and deletes none. It shows no other line, since one may
// hold a secret.
func lineEdits(c change) (edits []string) {
	former, edited := linesOf(c.Former), linesOf(c.New)
	for i, line := range edited {
		switch rest := edited[i+1:]; {
		case len(former) > 0 && line == former[0]:
		case len(former) == 0, len(rest) >= len(former) && rest[0] == former[0]:
			edits = append(edits, fmt.Sprintf("insert as line %d: %s", i+1, line))
			continue
		case line == "":
			edits = append(edits, fmt.Sprintf("make line %d blank", i+1))
		default:
			edits = append(edits, fmt.Sprintf("change line %d to: %s", i+1, line))
		}
		former = former[1:]
	}
	return edits
}

func linesOf(content *node.Content) (lines []string) {
	if content != nil {
		for line := range strings.Lines(strings.TrimPrefix(string(content.Data), "\ufeff")) {
			lines = append(lines, strings.TrimSpace(line))
		}
	}
	return lines
}

func stopCommand(process node.Process, verb string) []string {
	switch {
	case process.Service != "":
		return []string{"systemctl " + verb + " " + process.Service}
	case process.PID != 0:
		return []string{fmt.Sprintf("kill %d", process.PID)}
	}
	return nil
}

// removalCommands remove the pods in the waves of pods.Server.Waves. They stop each container first, because crictl rmp
// gives no grace period.
func (p *plan) removalCommands() (commands []string) {
	crictl := "crictl --runtime-endpoint " + p.OldEndpoint
	list, remove := crictl+" ps --quiet", crictl+" --timeout 2m rmp --force"
	stop := func(grace time.Duration) string {
		return fmt.Sprintf(" | xargs -r -n 1 -P 0 %s --timeout 2m stop --timeout %d", crictl, grace/time.Second)
	}
	if p.Adopt {
		for _, pod := range p.stopped {
			for _, sandbox := range pod.Sandboxes {
				commands = append(commands, list+" --pod "+sandbox.GetId()+stop(pod.Grace()), remove+" "+sandbox.GetId())
			}
		}
		return commands
	}
	longest := 30 * time.Second
	for _, pod := range p.stopped {
		longest = max(longest, pod.Grace())
	}
	// The shell chooses the pods, since they may have changed by the time it runs.
	return []string{
		fmt.Sprintf(`first=$(for pod in $(%s pods --quiet); do %[1]s inspectp --quiet $pod | grep -q '"network": "NODE"' || echo $pod; done)`, crictl),
		"echo $first | xargs -r -n 1 " + list + " --pod" + stop(longest),
		"echo $first | xargs -r " + remove,
		list + stop(longest),
		crictl + " --timeout 2m rmp --all --force",
	}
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
