package contract

import (
	"context"
	"path/filepath"
	"sync"
	"testing"

	"github.com/containerd/nri/pkg/api"
	"github.com/containerd/nri/pkg/stub"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

// nriPlugin adjusts each new container, and lowers the CPU shares of the one before it.
type nriPlugin struct {
	volume string
	synced chan []*api.Container

	mu       sync.Mutex
	previous string
}

func (p *nriPlugin) Synchronize(_ context.Context, _ []*api.PodSandbox, containers []*api.Container) ([]*api.ContainerUpdate, error) {
	p.synced <- containers
	return nil, nil
}

func (p *nriPlugin) CreateContainer(_ context.Context, _ *api.PodSandbox, c *api.Container) (*api.ContainerAdjustment, []*api.ContainerUpdate, error) {
	adjust := &api.ContainerAdjustment{}
	adjust.AddEnv("FROM_PLUGIN", c.GetName())
	adjust.AddMount(&api.Mount{Source: p.volume, Destination: "/from-plugin", Type: "bind", Options: []string{"rbind", "ro"}})
	adjust.SetLinuxCPUShares(512)
	adjust.AddCDIDevice(&api.CDIDevice{Name: "nri.example/card=only"})

	p.mu.Lock()
	defer p.mu.Unlock()
	var updates []*api.ContainerUpdate
	if p.previous != "" {
		update := &api.ContainerUpdate{ContainerId: p.previous}
		update.SetLinuxCPUShares(256)
		updates = append(updates, update)
	}
	p.previous = c.GetId()
	return adjust, updates, nil
}

func nriConnect(t *testing.T, socket string) (plugin stub.Stub, synced []*api.Container) {
	handler := &nriPlugin{volume: t.TempDir(), synced: make(chan []*api.Container, 1)}
	plugin, err := stub.New(handler, stub.WithSocketPath(socket), stub.WithPluginName("contract"), stub.WithPluginIdx("10"), stub.WithOnClose(func() {}))
	require.NoError(t, err)
	require.NoError(t, plugin.Start(t.Context()))
	t.Cleanup(plugin.Stop)
	return plugin, <-handler.synced
}

func TestNRIPluginsAdjustAndUpdateContainers(t *testing.T) {
	n := testbed.Use(t)
	socket := filepath.Join("/run/nri-contract", "nri.sock")
	if testbed.IsDocker() {
		refused := n.RunServer("--nri-socket", socket)
		assert.NotZero(t, refused.ExitCode)
		assert.Contains(t, refused.Stderr, "nri-socket")
		return
	}
	cdiSpecs := directoryWith(t, map[string]string{
		"card.json": `{"cdiVersion": "0.7.0", "kind": "nri.example/card", "devices": [{"name": "only", "containerEdits": {"env": ["CARD=only"]}}]}`,
	})
	server := n.NewServer("--nri-socket", socket, "--cdi-spec-dirs", cdiSpecs)
	plugin, _ := nriConnect(t, socket)
	shares := func(c *testbed.Container) int64 { return c.Status().GetResources().GetLinux().GetCpuShares() }

	pod := server.RunPod()
	first := pod.Start(func(c *runtimeapi.ContainerConfig) { c.Metadata.Name = "first" })
	assert.Equal(t, "first only\n", first.Sh("test -d /from-plugin && echo $FROM_PLUGIN $CARD"))
	assert.EqualValues(t, 512, shares(first))

	second := pod.Start()
	assert.EqualValues(t, 256, shares(first), "the update that came with the second container")

	update := &api.ContainerUpdate{ContainerId: second.ID}
	update.SetLinuxMemoryLimit(64 << 20)
	failed, err := plugin.UpdateContainers([]*api.ContainerUpdate{update})
	require.NoError(t, err)
	assert.Empty(t, failed)
	assert.Equal(t, "67108864\n", second.Sh("cat /sys/fs/cgroup/memory.max 2>/dev/null || cat /sys/fs/cgroup/memory/memory.limit_in_bytes"))

	server.Restart()
	_, synced := nriConnect(t, socket)
	require.Len(t, synced, 2)
	for _, c := range synced {
		assert.Equal(t, api.ContainerState_CONTAINER_RUNNING, c.GetState())
		assert.Contains(t, c.GetEnv(), "FROM_PLUGIN="+c.GetName())
	}
}
