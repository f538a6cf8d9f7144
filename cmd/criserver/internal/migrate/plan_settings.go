package migrate

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/criserver/criserver/cmd/criserver/internal/convert"
	"github.com/criserver/criserver/cmd/criserver/internal/migrate/node"
	"github.com/criserver/criserver/cmd/criserver/internal/migrate/pods"
	"github.com/criserver/criserver/internal/config"
)

func (m *Mover) planSettings(ctx context.Context, p *plan) (err error) {
	if p.converted, err = m.convertSettings(ctx, p); err != nil {
		return err
	}
	m.planProxy(ctx, p)
	if p.SettingsFiles, err = m.planChanges(p.converted.Files); err != nil {
		return err
	}
	for _, file := range p.SettingsFiles {
		if file.Former != nil && !sameData(file.Former, file.New) {
			p.note("%s exists, and is replaced; --rollback brings it back. Put settings of your own in config.d, where they stay and win.", file.Path)
		}
	}
	if p.settings, err = m.Criserver.Settings(p.converted.Files[0].Content); err != nil {
		return fmt.Errorf("criserver would not start with the new %s and its drop-ins: %w", config.DefaultFile, err)
	}
	if p.settings.Backend != p.Backend {
		p.obstacle("a file in config.d sets backend: %s, and this move is to %s (remove that line, or add --backend=%[1]s)", p.settings.Backend, p.Backend)
	}
	p.Adopt, p.Endpoint = p.From == criDockerd && p.settings.AdoptPods, p.settings.Endpoint
	if p.Endpoint == config.Inherited {
		p.Endpoint = config.Default().Endpoint
	}
	if node.SameSocket(p.Endpoint, p.OldEndpoint) {
		p.obstacle("a file in config.d gives criserver the old server's socket, %s (remove its container-runtime-endpoint)", p.Endpoint)
	}
	return nil
}

func (m *Mover) convertSettings(ctx context.Context, p *plan) (*convert.Result, error) {
	process, target := p.server.process, convert.Target{Backend: p.Backend, ConfigFile: config.DefaultFile}
	if p.From == plugin {
		return m.Criserver.FromContainerd(ctx, m.asContainerd(process, p.OldEndpoint), target)
	}
	err := m.ask(p.OldEndpoint, func(server pods.Server) (err error) {
		target.CgroupDriver, err = server.CgroupDriver(ctx)
		return err
	})
	if err != nil {
		return nil, err
	}
	if p.Backend == config.Containerd {
		// The plan says what could not be learnt from a Docker that does not answer.
		p.docker, _ = m.Criserver.AskDocker(ctx, dockerEndpoint(process))
		target.Docker = p.docker
	}
	if process.PID == p.kubeletProcess.PID {
		p.note("cri-dockerd is built into %s, so its settings cannot be read: compare the CNI directories and the pause image.", process.Name())
		return m.Criserver.FromCRIDockerd(nil, target)
	}
	defaults, err := m.Criserver.CRIDockerdDefaults(ctx, process.Binary)
	if err != nil {
		return nil, err
	}
	return m.Criserver.FromCRIDockerd(slices.Concat(defaults, process.Args[1:]), target)
}

func dockerEndpoint(criDockerd node.Process) string {
	endpoint, _ := criDockerd.Flag("docker-endpoint")
	return cmp.Or(endpoint, config.Default().DockerEndpoint)
}
