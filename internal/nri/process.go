package nri

import (
	"context"
	"slices"

	"github.com/containerd/nri/pkg/api"
	specs "github.com/opencontainers/runtime-spec/specs-go"
	"github.com/sirupsen/logrus"

	"github.com/criserver/criserver/proto/statev1"
)

// A process is a container's command line and environment. They may hold secrets, so they stay out of
// its record, and are read from the daemon after a restart.
type process struct{ args, env []string }

func (p *Plugins) rememberProcess(record *statev1.Container, of *specs.Process) process {
	known := process{args: slices.Clone(of.Args), env: slices.Clone(of.Env)}
	p.processes.Store(record.GetKey(), known)
	return known
}

// describe is a container as plugins see it.
func (p *Plugins) describe(ctx context.Context, record *statev1.Container) *api.Container {
	c := containerOf(record)
	remembered, _ := p.processes.Load(record.GetKey())
	known, found := remembered.(process)
	if !found {
		ctx, cancel := context.WithTimeout(ctx, requestLimit)
		defer cancel()
		read, err := p.host.Process(ctx, record)
		if err != nil {
			logrus.WithError(err).WithField("container_id", record.GetId()).Warn("NRI plugins are not told the container's command and environment")
			return c
		}
		known = p.rememberProcess(record, read)
	}
	c.Args, c.Env = slices.Clone(known.args), slices.Clone(known.env)
	return c
}
