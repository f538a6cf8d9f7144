package migrate

import (
	"archive/tar"
	"bytes"
	"io"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/test/testbed"
)

const (
	ourSocket    = "unix:///run/criserver/criserver.sock"
	pauseImage   = testbed.RegistryHost + "/pause:1"
	programImage = testbed.RegistryHost + "/programs:1"
	manifests    = "/etc/kubernetes/manifests/"
	// proxy is containerd's. Nothing is pulled, so nothing calls it.
	proxy = `http://u:hunter2%40"\$x@127.0.0.1:1`
)

// The files that both kinds of node have. kubelet is set up as kubeadm does it, but with no API server.
var commonFiles = map[string]string{
	"/etc/cni/net.d/10-testbed.conflist": testbed.BridgeNetwork,
	"/etc/containerd/config.toml": `version = 2

[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "` + pauseImage + `"
[plugins."io.containerd.grpc.v1.cri".cni]
  bin_dir = "` + testbed.CNIBinDir + `"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
  runtime_type = "io.containerd.runc.v2"
  options = {SystemdCgroup = true}
`,
	"/etc/systemd/system/containerd.service.d/proxy.conf": "[Service]\nEnvironmentFile=/etc/containerd/proxy.env\n",
	"/etc/containerd/proxy.env":                           "HTTPS_PROXY='" + proxy + "'\n",
	"/etc/systemd/system/kubelet.service": `[Service]
EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env
ExecStart=/mnt/bin/kubelet --config=/var/lib/kubelet/config.yaml $KUBELET_KUBEADM_ARGS
Restart=always
RestartSec=2

[Install]
WantedBy=multi-user.target
`,
	"/var/lib/kubelet/config.yaml": `apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
cgroupDriver: systemd
containerRuntimeEndpoint: ""
enableServer: false
failSwapOn: false
staticPodPath: ` + manifests + "\n",
	manifests + "on-pod-network.yaml":  lockingPod("on-pod-network", false),
	manifests + "on-node-network.yaml": lockingPod("on-node-network", true),
}

// criDockerdFiles have socket activation, and a kubelet that requires cri-dockerd.
var criDockerdFiles = map[string]string{
	"/etc/systemd/system/cri-docker.socket": "[Socket]\nListenStream=%t/cri-dockerd.sock\n\n[Install]\nWantedBy=sockets.target\n",
	"/etc/systemd/system/cri-docker.service": `[Unit]
Requires=cri-docker.socket
After=docker.service

[Service]
Type=notify
ExecStart=/mnt/bin/cri-dockerd --container-runtime-endpoint fd:// --cni-bin-dir=` + testbed.CNIBinDir + ` --pod-infra-container-image=` + pauseImage + `
Restart=always

[Install]
WantedBy=multi-user.target
`,
	"/etc/systemd/system/kubelet.service.d/10-cri.conf": "[Unit]\nRequires=cri-docker.service\nAfter=cri-docker.service\n",
	"/var/lib/kubelet/kubeadm-flags.env":                `KUBELET_KUBEADM_ARGS="--container-runtime-endpoint=unix:///var/run/cri-dockerd.sock"` + "\n",
}

// oldSocket is that of the server that the guest begins with.
func oldSocket() string {
	if testbed.IsDocker() {
		return "unix:///var/run/cri-dockerd.sock"
	}
	return "unix:///run/containerd/containerd.sock"
}

func nodeFiles() map[string]string {
	files := maps.Clone(commonFiles)
	files["/etc/crictl.yaml"] = "runtime-endpoint: " + oldSocket() + "\n"
	if testbed.IsDocker() {
		maps.Copy(files, criDockerdFiles)
	}
	return files
}

// setUpNode makes the guest a node of the backend's usual server. Both daemons run, and both have the images.
func setUpNode(t *testing.T) {
	for path, content := range nodeFiles() {
		writeFile(t, path, content)
	}
	run(t, "systemctl", "daemon-reload")
	run(t, "systemctl", "restart", "containerd", "docker")
	loadImage(t, pauseImage, []string{"/bin/catatonit", "-P"}, "catatonit")
	loadImage(t, programImage, nil, "busybox", "flock")
	if testbed.IsDocker() {
		run(t, "systemctl", "enable", "--now", "cri-docker.socket", "cri-docker.service")
	}
	run(t, "systemctl", "enable", "--now", "kubelet")
}

func loadImage(t *testing.T, reference string, entrypoint []string, programs ...string) {
	var archive bytes.Buffer
	files := map[string]testbed.File{}
	for _, program := range programs {
		more, err := testbed.ProgramFiles(program, "/bin/"+program)
		require.NoError(t, err)
		maps.Copy(files, more)
	}
	writer := tar.NewWriter(&archive)
	for path, file := range files {
		require.NoError(t, writer.WriteHeader(&tar.Header{Name: path[1:], Mode: 0o755, Size: int64(len(file.Content))}))
		_, err := io.WriteString(writer, file.Content)
		require.NoError(t, err)
	}
	require.NoError(t, writer.Close())
	image, err := mutate.ConfigFile(empty.Image, &v1.ConfigFile{
		OS: "linux", Architecture: runtime.GOARCH, RootFS: v1.RootFS{Type: "layers"}, Config: v1.Config{Entrypoint: entrypoint},
	})
	require.NoError(t, err)
	image, err = mutate.AppendLayers(image, static.NewLayer(archive.Bytes(), types.DockerUncompressedLayer))
	require.NoError(t, err)
	tag, err := name.NewTag(reference)
	require.NoError(t, err)
	saved := filepath.Join(t.TempDir(), "image.tar")
	require.NoError(t, tarball.WriteToFile(saved, tag, image))
	run(t, "docker", "load", "--input", saved)
	run(t, "ctr", "--namespace", "k8s.io", "images", "import", saved)
}

func writeFile(t *testing.T, path, content string) {
	t.Helper()
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
	require.NoError(t, os.WriteFile(path, []byte(content), 0o644))
}

func run(t *testing.T, program string, args ...string) string {
	t.Helper()
	output, err := exec.Command(program, args...).CombinedOutput()
	require.NoError(t, err, "%s %q\n%s", program, args, output)
	return strings.TrimSpace(string(output))
}

// unitStates has a line such as "active enabled" for each unit.
func unitStates(t *testing.T, units ...string) (states []string) {
	t.Helper()
	shown := run(t, "systemctl", append([]string{"show", "--value", "--property=ActiveState,UnitFileState"}, units...)...)
	for unit := range strings.SplitSeq(shown, "\n\n") {
		states = append(states, strings.ReplaceAll(unit, "\n", " "))
	}
	return states
}
