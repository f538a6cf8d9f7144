package migrate

import (
	"context"
	"maps"
	"slices"
	"strings"

	"github.com/criserver/criserver/cmd/criserver/internal/convert"
	"github.com/criserver/criserver/cmd/criserver/internal/migrate/node"
	"github.com/criserver/criserver/internal/config"
)

const (
	// proxyFile holds the values, since systemctl show gives any user a unit's Environment=.
	proxyFile = "/etc/criserver/proxy.env"
	// proxyDropIn sorts early, so that the operator's own environment files win.
	proxyDropIn = node.UnitDirectory + "/criserver.service.d/00-migrate-proxy.conf"
)

// inDoubleQuotes escapes what systemd.exec(5) asks of an environment file.
var inDoubleQuotes = strings.NewReplacer(`\`, `\\`, `"`, `\"`, "`", "\\`", `$`, `\$`)

// planProxy carries over the proxy of the daemon that pulled images, or names it. A value may hold a login, and is never shown.
func (m *Mover) planProxy(ctx context.Context, p *plan) {
	if p.From == criDockerd && p.Backend == config.Docker {
		return
	}
	former, next := "containerd", "criserver"
	if p.From == criDockerd {
		former = "dockerd"
	} else if p.Backend == config.Docker {
		next = "dockerd"
	}
	variables, err := m.proxyVariables(ctx, p)
	names := slices.Sorted(maps.Keys(variables))
	proxied := slices.ContainsFunc(names, func(name string) bool { return !strings.EqualFold(name, "NO_PROXY") })
	switch {
	case proxied && p.Backend == config.Containerd && m.Systemd.Running():
		content := []byte("# Made by `criserver migrate` from the environment of " + former + ".\n")
		for _, name := range names {
			content = append(content, name+`="`+inDoubleQuotes.Replace(variables[name])+"\"\n"...)
		}
		p.converted.Files = append(p.converted.Files, convert.File{Path: proxyFile, Content: content, Mode: 0o600, Secret: true},
			convert.File{Path: proxyDropIn, Content: []byte("[Service]\nEnvironmentFile=-" + proxyFile + "\n"), Mode: 0o644})
		p.note("criserver pulls images itself, so %s gives it %s's %s. CNI plugins inherit them.", proxyFile, former, list(names))
	case proxied:
		p.note("%s pulls images with %s. Give %s the same before the move, since it pulls from then on.", former, list(names), next)
	case p.docker != nil && p.docker.Proxy:
		p.note("dockerd has a proxy that is not carried over, such as one in daemon.json. Give criserver HTTP_PROXY, HTTPS_PROXY and NO_PROXY " +
			"before the move, since it pulls from then on.")
	case err != nil && p.docker == nil:
		p.note("The environment of %s cannot be read. If it has a proxy, give %s the same before the move, since it pulls from then on.", former, next)
	}
}

// proxyVariables returns those of the daemon that has pulled until now.
func (m *Mover) proxyVariables(ctx context.Context, p *plan) (variables map[string]string, err error) {
	puller := p.server.process
	if p.From == criDockerd {
		if puller, err = m.findListener(ctx, dockerEndpoint(puller)); err != nil {
			return nil, err
		}
	}
	environment, err := m.Processes.Environment(puller.PID)
	variables = map[string]string{}
	for _, entry := range environment {
		name, value, _ := strings.Cut(entry, "=")
		if value != "" && slices.Contains([]string{"HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"}, strings.ToUpper(name)) {
			variables[name] = value
		}
	}
	return variables, err
}
