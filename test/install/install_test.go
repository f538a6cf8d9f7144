// Package install checks that what `make install` and `make deb` produce stands on its own.
package install

import (
	"context"
	"debug/elf"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m) }

// makeInCopy runs make in a copy of the sources, with nothing that an earlier build left, and deletes the copy.
func makeInCopy(t *testing.T, args ...string) {
	t.Helper()
	// Go's build cache is keyed by directory, so a fixed one spares each case a full compile.
	const checkout = "/var/tmp/a checkout"
	defer func() { require.NoError(t, os.RemoveAll(checkout)) }()
	require.NoError(t, os.Mkdir(checkout, 0o755))
	for _, command := range [][]string{
		{"sh", "-c", `tar -C ../.. --exclude=./.git --exclude=./bin --exclude=./dist -cf - . | tar -C "$0" -xf -`, checkout},
		append([]string{"make", "-C", checkout}, args...),
	} {
		output, err := exec.CommandContext(t.Context(), command[0], command[1:]...).CombinedOutput()
		require.NoError(t, err, "%q\n%s", command, output)
	}
}

func requireInstalled(t *testing.T, root, prefix string, machine elf.Machine) {
	t.Helper()
	for _, pattern := range []string{
		"lib/systemd/system/criserver.socket", "share/criserver/config.yaml", "share/criserver/cri-dockerd.yaml",
		"share/doc/criserver/copyright", "share/bash-completion/completions/criserver", "share/zsh/*/_criserver",
		"share/fish/vendor_completions.d/criserver.fish",
	} {
		found, err := fs.Glob(os.DirFS(root+prefix), pattern)
		require.NoError(t, err)
		assert.Len(t, found, 1, pattern)
	}
	unit, err := os.ReadFile(root + prefix + "/lib/systemd/system/criserver.service")
	require.NoError(t, err)
	assert.Contains(t, string(unit), "\nExecStart="+prefix+"/bin/criserver\n")

	binary, err := elf.Open(root + prefix + "/bin/criserver")
	require.NoError(t, err)
	defer binary.Close()
	assert.Equal(t, machine, binary.Machine)
	assert.Nil(t, binary.Section(".interp"), "the binary is static")
}

// serve runs an installed binary in place of the node's server.
func serve(t *testing.T, n *testbed.Node, socket string, command ...string) *testbed.Client {
	t.Helper()
	n.Server.Stop()
	client := n.Connect(socket)
	n.StartProcess("installed", func(ctx context.Context) error {
		_, err := client.Runtime.Version(ctx, &runtimeapi.VersionRequest{})
		return err
	}, append(command, "--backend="+testbed.Backend())...)
	client.WaitReady()
	return client
}

var machines = map[string]elf.Machine{"amd64": elf.EM_X86_64, "arm64": elf.EM_AARCH64}

func TestMakeInstall(t *testing.T) {
	n := testbed.Use(t)
	root := filepath.Join(t.TempDir(), "it's staged")
	const prefix = "/opt/criserver"
	makeInCopy(t, "install", "DESTDIR="+root, "PREFIX="+prefix)
	requireInstalled(t, root, prefix, machines[runtime.GOARCH])

	client := serve(t, n, n.Socket, root+prefix+"/bin/criserver", "--config", root+prefix+"/share/criserver/config.yaml")
	assert.Equal(t, "installed\n", client.RunPod().RunToExit(testbed.Command("echo", "installed")).Stdout)
}

func unpackDeb(t *testing.T, n *testbed.Node, arch string) (root string) {
	t.Helper()
	dist, root := t.TempDir(), t.TempDir()
	makeInCopy(t, "deb", "DISTDIR="+dist, "GOARCH="+arch, "VERSION=1.2.3-rc.1")
	deb := filepath.Join(dist, "criserver_1.2.3~rc.1_"+arch+".deb")
	assert.Equal(t, arch, n.MustRun("dpkg-deb", "--field", deb, "Architecture"))
	n.MustRun("dpkg-deb", "--extract", deb, root)
	requireInstalled(t, root, "/usr", machines[arch])
	return root
}

func TestDebWithItsMigrationAndNetworkExamples(t *testing.T) {
	n := testbed.Use(t)
	root := unpackDeb(t, n, runtime.GOARCH)
	binary, examples := root+"/usr/bin/criserver", root+"/usr/share/criserver"
	assert.Equal(t, "criserver 1.2.3-rc.1", n.MustRun(binary, "--version"))

	client := serve(t, n, "/var/run/cri-dockerd.sock", binary, "--config", examples+"/cri-dockerd.yaml", "--cni-conf-dir", examples)
	pod := client.RunPod()
	assert.True(t, strings.HasPrefix(pod.IP(), "10.88."), pod.IP())
	missing := filepath.Join(t.TempDir(), "missing")
	assert.Zero(t, pod.RunToExit(testbed.Mount(missing, "/data"), testbed.Command("touch", "/data/file")).ExitCode)
	assert.FileExists(t, missing+"/file")
}

func TestDebForTheOtherArchitecture(t *testing.T) {
	for arch := range machines {
		if arch != runtime.GOARCH {
			unpackDeb(t, testbed.Use(t), arch)
		}
	}
}
