package migrate

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	"github.com/criserver/criserver/cmd/criserver/internal/convert"
	"github.com/criserver/criserver/cmd/criserver/internal/migrate/pods"
	"github.com/criserver/criserver/internal/config"
)

// ShowSettings prints the plan's settings for a containerd configuration. It looks at nothing else of the node.
func (m *Mover) ShowSettings(ctx context.Context, containerdConfig string) error {
	// containerd takes a missing file for an empty one.
	if content, err := m.Files.Read(containerdConfig); err != nil {
		return err
	} else if content == nil {
		return fmt.Errorf("--containerd-config: %s does not exist", containerdConfig)
	}
	target := convert.Target{Backend: cmp.Or(m.Backend, config.Containerd), ConfigFile: config.DefaultFile}
	converted, err := m.Criserver.FromContainerd(ctx, convert.Containerd{ConfigFile: containerdConfig}, target)
	if err != nil {
		return err
	}
	converted.Differences = append(converted.Differences, "The file does not show a proxy in containerd's environment: the full plan looks for one.")
	m.say("From: %s, with %s\nTo:   criserver on %s", plugin, containerdConfig, target.Backend)
	m.printSettings(converted)
	return nil
}

func (m *Mover) printPlan(p *plan) {
	origin := "kubelet's endpoint is unknown"
	if p.kubelet != nil {
		origin = "from " + p.kubelet.Origin
	}
	m.say("From: %s (%s, process %d), at %s (%s)", p.From, p.server.version, p.server.process.PID, p.OldEndpoint, origin)
	m.say("To:   criserver on %s, at %s", p.Backend, p.Endpoint)
	m.printSettings(p.converted)

	var fates []string
	for _, pod := range p.pods {
		fates = append(fates, pod.Name+": "+p.fate(pod))
	}
	m.section("Pods", fates)
	m.section("Notes", p.notes)

	if p.byHand {
		m.say("\nSteps, to take by hand as root:")
		for i, s := range p.manualSteps() {
			m.say("  %2d. %s", i+1, s.title)
			for _, command := range s.commands {
				m.say("        %s", command)
			}
		}
	} else {
		m.say("\nSteps:")
		for i, s := range p.forwardSteps() {
			m.say("  %2d. %s", i+1, s.title)
		}
	}
	m.section("--apply cannot move this node", p.obstacles)
}

func (m *Mover) printSettings(converted *convert.Result) {
	for _, file := range converted.Files {
		if file.Secret {
			m.say("\n%s holds secrets, and is not shown.", file.Path)
			continue
		}
		m.say("\n%s:", file.Path)
		for line := range strings.Lines(string(file.Content)) {
			m.say("%s", strings.TrimRight("    "+line, " \n"))
		}
	}
	var dropped []string
	for _, d := range converted.Dropped {
		dropped = append(dropped, strings.TrimSuffix(d.Setting+" = "+d.Value, " = ")+": "+d.Reason)
	}
	m.section("Not carried over", dropped)
	m.section("What will differ", converted.Differences)
}

func (m *Mover) section(title string, items []string) {
	if len(items) > 0 {
		m.say("\n%s:\n  - %s", title, strings.Join(items, "\n  - "))
	}
}

func (p *plan) fate(pod *pods.Pod) string {
	if !p.stops(pod) {
		return "adopted, with no restart"
	}
	fate := "removed; no container of it runs"
	if len(pod.Running()) > 0 {
		fate = "stopped" + graceNote(pod) + ", and started anew"
	}
	if pod.HasPreStop() {
		fate += "; its preStop hook does not run"
	}
	if reason := p.refused[pod.UID]; reason != nil {
		fate += fmt.Sprintf("; it cannot be adopted: %v", reason)
	}
	return fate
}
