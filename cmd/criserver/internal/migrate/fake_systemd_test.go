package migrate

import (
	"context"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"syscall"

	"github.com/criserver/criserver/cmd/criserver/internal/migrate/node"
	"github.com/criserver/criserver/internal/config"
)

type fakeUnit struct {
	enabled, active bool
	program         string
	pid             int
	requires, needs []string
	// proxy is the environment file with which it was last started.
	proxy string
	// broken fails each start.
	broken bool
}

// fakeSystemd is the node's units, and their processes.
type fakeSystemd struct{ *fakeNode }

func (s fakeSystemd) Running() bool { return !s.noSystemd }

func (s fakeSystemd) Show(_ context.Context, name string) (node.Unit, error) {
	unit := s.units[name]
	if unit == nil {
		return node.Unit{Name: name}, nil
	}
	shown := node.Unit{Name: name, Loaded: true, Active: unit.active, Enabled: unit.enabled, MainPID: unit.pid, Requires: unit.requires, Needs: unit.needs}
	switch name {
	case "kubelet.service":
		shown.Files, shown.EnvironmentFiles = []string{kubeletUnitFile}, []string{kubeletFlags}
	case "cri-docker.service":
		shown.Sockets = []string{"cri-docker.socket"}
	}
	return shown, nil
}

func (fakeSystemd) Activated(_ context.Context, socket string) (string, error) {
	return map[string]string{dockerdSocket: "cri-docker.service", ourSocket: "criserver.service"}[socket], nil
}

func (s fakeSystemd) Do(ctx context.Context, args ...string) error {
	return s.effect(ctx, strings.Join(args, " "), func() error {
		verb := args[0]
		if verb == "daemon-reload" {
			s.loaded = maps.Clone(s.files)
		}
		for _, name := range args[1:] {
			switch {
			case name == "--no-reload":
			case verb == "enable", verb == "disable":
				s.units[name].enabled = verb == "enable"
			case verb == "stop", verb == "restart":
				s.stop(name)
			}
			if verb == "start" || verb == "restart" {
				if err := s.start(name); err != nil {
					return err
				}
			}
		}
		return nil
	})
}

func (n *fakeNode) stop(name string) {
	n.units[name].active, n.units[name].pid = false, 0
	for other, unit := range n.units {
		if slices.Contains(unit.requires, name) {
			n.stop(other)
		}
	}
}

var pathTest = regexp.MustCompile(`(?m)^(Assert|Condition)PathExists=!(.*)$`)

func (n *fakeNode) start(name string) error {
	unit := n.units[name]
	for _, required := range unit.requires {
		if err := n.start(required); err != nil {
			return err
		}
	}
	if unit.active {
		return nil
	}
	if test := pathTest.FindStringSubmatch(n.loaded.Text(holdFile(name))); test != nil && n.files.Text(test[2]) != "" {
		if test[1] == "Assert" {
			return fmt.Errorf("assertion failed on job for %s", name)
		}
		return nil
	}
	if unit.broken {
		return fmt.Errorf("job for %s failed", name)
	}
	unit.active = true
	if unit.program != "" {
		n.lastID++
		unit.pid = 100 + n.lastID
	}
	switch unit.program {
	case "containerd":
		n.pluginOn = !strings.Contains(n.files.Text(containerdFile), "disabled_plugins")
	case "criserver":
		if unit.proxy = ""; strings.Contains(n.loaded.Text(proxyDropIn), "EnvironmentFile=-"+proxyFile) {
			unit.proxy = n.files.Text(proxyFile)
		}
		n.adopts = strings.Contains(n.files.Text(config.DefaultFile), "adopt-pods: true")
	case "kubelet":
		n.startKubelet()
	}
	return nil
}

// reboot ends every process, and starts the enabled units.
func (n *fakeNode) reboot() {
	n.files.Set(bootIDFile, n.files.Text(bootIDFile)+"1")
	maps.DeleteFunc(n.files, func(path string, _ node.Content) bool { return strings.HasPrefix(path, "/sys/") })
	for _, sandbox := range n.sandboxes {
		sandbox.ready = false
		for _, container := range sandbox.containers {
			container.running = false
		}
	}
	n.loaded = maps.Clone(n.files)
	for name := range n.units {
		n.stop(name)
	}
	for _, name := range slices.Sorted(maps.Keys(n.units)) {
		if n.units[name].enabled {
			_ = n.start(name) // One that is held stays off.
		}
	}
	n.settle()
}

// meddle starts what a configuration manager that knows nothing of the move would.
func (n *fakeNode) meddle() {
	for _, name := range []string{"cri-docker.service", "containerd.service", "kubelet.service"} {
		if n.units[name] != nil {
			_ = n.start(name) // One that is held stays off.
		}
	}
	n.settle()
}

func (s fakeSystemd) All() ([]node.Process, error) {
	all := slices.Clone(s.strays)
	for name, unit := range s.units {
		if unit.pid == 0 {
			continue
		}
		process := node.Process{PID: unit.pid, Args: []string{"/usr/bin/" + unit.program}, Directory: "/"}
		switch unit.program {
		case "kubelet":
			process.Args = s.kubeletArgs
		case "cri-dockerd":
			process.Args = append(process.Args, "--network-plugin=cni")
		}
		if !s.noSystemd {
			process.Service = name
		}
		all = append(all, process)
	}
	return all, nil
}

func (s fakeSystemd) Listener(_ context.Context, socket string) (int, error) {
	unit := s.units[serviceAt[socket]]
	switch {
	case unit == nil || !unit.active:
		return 0, syscall.ECONNREFUSED
	case socket == pluginSocket || socket == dockerSocket || s.noSystemd:
		return unit.pid, nil
	}
	return 1, nil
}

func (s fakeSystemd) Environment(pid int) ([]string, error) {
	for _, unit := range s.units {
		if unit.pid == pid {
			return s.environments[unit.program], nil
		}
	}
	return nil, syscall.ESRCH
}

var serviceAt = map[string]string{
	dockerdSocket: "cri-docker.service", dockerSocket: "docker.service", pluginSocket: "containerd.service", ourSocket: "criserver.service",
}
