package testbed

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"os"
	"os/exec"
	"reflect"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/health/grpc_health_v1"
)

// The daemons listen where they do on a real node.
const (
	DockerSocket     = "/run/docker.sock"
	ContainerdSocket = "/run/containerd/containerd.sock"
)

// CrunHandler is the second runtime handler, which both backends have.
const CrunHandler = "crun"

// DaemonConfig says how a daemon differs from the node's usual one.
type DaemonConfig struct {
	// Flags are added to the command line.
	Flags []string
	// Stack runs the daemon of another stack. The suite needs [NeedsBothStacks].
	Stack string

	// NoLiveRestore makes containers die with dockerd.
	NoLiveRestore bool
	// LogDriver is dockerd's default log driver.
	LogDriver string
	// ClassicImageStore makes the latest dockerd use overlay2, as older ones do, in place of containerd's store.
	ClassicImageStore bool
	// Settings are further keys of dockerd's daemon.json, with their values as JSON.
	Settings map[string]json.RawMessage

	// PluginRuntimes is TOML for the table of the CRI plugin's runtimes, such as kata.runtime_type = "...".
	PluginRuntimes string
	// Tables are further TOML tables of containerd's configuration, each with its header.
	Tables string
	// CRIPlugin turns containerd's own CRI plugin on. It serves on [ContainerdSocket].
	CRIPlugin bool
	// OnlyCRIServiceOff turns the plugin off as docs/install.md does, which leaves its parts and NRI loaded.
	OnlyCRIServiceOff bool
}

// Daemon controls dockerd or containerd.
type Daemon struct {
	Process
	launchFor func(DaemonConfig) launch
}

// Restart stops and starts the daemon, and waits for the node's server to be ready.
func (d *Daemon) Restart() {
	d.t.Helper()
	d.Stop()
	d.Start()
	running.server.handle(d.t).waitReadyIfPossible()
}

// Reconfigure is Restart with another configuration, which lasts until the test ends.
func (d *Daemon) Reconfigure(config DaemonConfig) {
	d.t.Helper()
	if config.Stack != "" {
		require.NotEmpty(d.t, os.Getenv(stackPathVariable(config.Stack)), "the %s stack needs testbed.NeedsBothStacks", config.Stack)
	}
	d.relaunch(d.launchFor(config))
	running.server.handle(d.t).waitReadyIfPossible()
}

func (c DaemonConfig) stack() string { return cmp.Or(c.Stack, Stack()) }

// isHostUnit reports whether the machine's own service can serve: it has no way to take a test's settings.
func (c DaemonConfig) isHostUnit() bool { return OnHost() && reflect.ValueOf(c).IsZero() }

func crunPath() string {
	path, err := exec.LookPath("crun")
	if err != nil {
		return "crun" // the daemon reports it when a pod asks for it
	}
	return path
}

func dockerdLaunch(c DaemonConfig) launch {
	if c.isHostUnit() {
		return launch{unit: "docker"}
	}
	settings := map[string]json.RawMessage{
		"containerd":   fmt.Appendf(nil, "%q", ContainerdSocket),
		"live-restore": fmt.Append(nil, !c.NoLiveRestore),
		"log-driver":   fmt.Appendf(nil, "%q", cmp.Or(c.LogDriver, "json-file")),
		"runtimes":     fmt.Appendf(nil, `{%q: {"path": %q}}`, CrunHandler, crunPath()),
		// Pods get their network from CNI.
		"bridge":   []byte(`"none"`),
		"iptables": []byte("false"),
	}
	if c.stack() == Latest {
		settings["ip6tables"] = []byte("false")
		settings["features"] = fmt.Appendf(nil, `{"containerd-snapshotter": %t}`, !c.ClassicImageStore)
	}
	maps.Copy(settings, c.Settings)
	text, err := json.Marshal(settings)
	if err != nil {
		panic(fmt.Sprint("DaemonConfig.Settings holds a value that is not JSON: ", err))
	}
	const file = nodeDir + "/daemon.json"
	return launch{
		command: append([]string{"dockerd", "--config-file", file}, c.Flags...),
		path:    os.Getenv(stackPathVariable(c.stack())),
		files:   map[string]string{file: string(text)},
	}
}

// containerdConfig is in version 2, which every containerd from 1.6 on reads.
const containerdConfig = `version = 2
disabled_plugins = [%s]

[plugins."io.containerd.grpc.v1.cri"]
restrict_oom_score_adj = true
sandbox_image = %q
cni.bin_dir = %q

[plugins."io.containerd.grpc.v1.cri".containerd.runtimes]
runc.runtime_type = "io.containerd.runc.v2"
crun.runtime_type = "io.containerd.runc.v2"
crun.options.BinaryName = %q
`

func containerdLaunch(c DaemonConfig) launch {
	if c.isHostUnit() {
		return launch{unit: Containerd}
	}
	disabled := `"io.containerd.internal.v1.opt"` // it would create /opt/containerd on the host
	if c.OnlyCRIServiceOff {
		disabled += `, "io.containerd.grpc.v1.cri"`
	} else if !c.CRIPlugin && !IsBuiltin() {
		disabled += `, "io.containerd.grpc.v1.cri", "io.containerd.cri.v1.images", "io.containerd.cri.v1.runtime", "io.containerd.nri.v1.nri"`
	}
	const file = nodeDir + "/containerd.toml"
	return launch{
		command: append([]string{Containerd, "--config", file}, c.Flags...),
		path:    os.Getenv(stackPathVariable(c.stack())),
		files:   map[string]string{file: fmt.Sprintf(containerdConfig, disabled, PauseImage, CNIBinDir, crunPath()) + c.PluginRuntimes + "\n" + c.Tables},
	}
}

func containerdAnswers(ctx context.Context) error {
	conn, err := dial(ContainerdSocket)
	if err != nil {
		return err
	}
	defer conn.Close()
	_, err = grpc_health_v1.NewHealthClient(conn).Check(ctx, &grpc_health_v1.HealthCheckRequest{})
	return err
}

func dockerdAnswers(ctx context.Context) error {
	_, err := pingDockerd(ctx)
	return err
}

// DockerAPIBefore reports whether the backend is a Docker whose Engine API is older than 1.minor.
func (n *Node) DockerAPIBefore(minor int) bool {
	n.t.Helper()
	if !IsDocker() {
		return false
	}
	ctx, cancel := patientContext()
	defer cancel()
	version, err := pingDockerd(ctx)
	require.NoError(n.t, err)
	actual, err := strconv.Atoi(strings.TrimPrefix(version, "1."))
	require.NoError(n.t, err)
	return actual < minor
}

// containerdReached is the PID of the containerd that dockerd was last seen to reach.
var containerdReached atomic.Int64

// awaitDockerdsContainerd keeps an earlier test's restart of containerd from failing this one. dockerd dials it
// again only after a backoff, and answers pings meanwhile.
func awaitDockerdsContainerd(t testing.TB) {
	t.Helper()
	pid := int64(running.containerd.pid())
	if pid == containerdReached.Load() || !running.containerd.serving() || !running.dockerd.serving() {
		return
	}
	Eventually(t, "dockerd to reach containerd", func() error {
		ctx, cancel := patientContext()
		defer cancel()
		_, version, err := askDockerd(ctx, "/version")
		if err == nil && !strings.Contains(version, `"Name":"containerd"`) {
			return errors.New("dockerd lists no version of containerd")
		}
		return err
	})
	containerdReached.Store(pid)
}

func pingDockerd(ctx context.Context) (apiVersion string, err error) {
	header, _, err := askDockerd(ctx, "/_ping")
	return header.Get("Api-Version"), err
}

func askDockerd(ctx context.Context, path string) (_ http.Header, body string, _ error) {
	client := http.Client{Transport: &http.Transport{
		DisableKeepAlives: true,
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", DockerSocket)
		},
	}}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://docker"+path, http.NoBody)
	if err != nil {
		return nil, "", err
	}
	response, err := client.Do(request)
	if err != nil {
		return nil, "", err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return nil, "", fmt.Errorf("GET %s: %s", path, response.Status)
	}
	text, err := io.ReadAll(response.Body)
	return response.Header, string(text), err
}
