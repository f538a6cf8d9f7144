package convert

import (
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/internal/config"
)

// What config.yaml has for a plugin with its defaults and the systemd driver, by containerd's major version.
const fromAnyPlugin = `{backend: containerd, cgroup-driver: systemd, create-missing-host-paths: true, selinux: "off", image-pull-progress-deadline: 5m0s}`

var fromPlugin = map[int]string{
	1: "{containerd-hosts-dir: [], unprivileged-ports: false, unprivileged-ping: false}",
	2: "{containerd-hosts-dir: [/etc/containerd/certs.d, /etc/docker/certs.d], nri-socket: /var/run/nri/nri.sock}",
}

// A node is a directory of testdata, and what becomes of it. NODE stands for that directory, and TARGET for criserver's.
type node struct {
	name string
	// version is that of its file. only is the one major version of containerd that reads it, if not both.
	version, only int
	// needsLoader marks a file that containerd rewrites as it loads it, so that the stand-in cannot print it.
	needsLoader bool
	want        string
	dropped     string
	// wantOn and droppedOn add to those for one major version.
	wantOn, droppedOn map[int]string
	difference        string
}

var nodes = []node{
	{name: "eks-al2", version: 2, want: `
		pod-infra-container-image: 111122223333.dkr.ecr.eu-west-1.amazonaws.com/eks/pause:3.5
		containerd-hosts-dir: [/etc/containerd/certs.d, /etc/docker/certs.d]
		discard-unpacked-layers: true`},
	{name: "eks-al2023", version: 3, only: 2, want: `
		pod-infra-container-image: localhost/kubernetes/pause
		discard-unpacked-layers: true
		runtime-handlers: {runc: {binary: /usr/sbin/runc, base-runtime-spec: NODE/base-spec.json}}`},
	{name: "gke", version: 2, difference: "10-containerd-net.conflist", want: `
		pod-infra-container-image: gke.gcr.io/pause:3.8@sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef
		max-log-line-size: 256Ki
		cni-bin-dir: [/home/kubernetes/bin]
		cni-conf-template: NODE/cni.template
		containerd-hosts-dir: [TARGET/certs.d]
		runtime-handlers: {gvisor: {type: io.containerd.runsc.v1, pod-annotations: [dev.gvisor.*],
		  options: {TypeUrl: io.containerd.runsc.v1.options, ConfigPath: /run/containerd/runsc/config.toml}}}`},
	{name: "k3s-1", version: 2, difference: "k3s and RKE2 rewrite", dropped: `registry.mirrors."docker.io".rewrite."^rancher/(.*)"`, want: `
		pod-infra-container-image: rancher/mirrored-pause:3.6
		unprivileged-ports: null
		unprivileged-ping: null
		streaming-bind-addr: 127.0.0.1:10010
		cni-bin-dir: [/var/lib/rancher/k3s/data/current/bin]
		cni-conf-dir: /var/lib/rancher/k3s/agent/etc/cni/net.d
		containerd-hosts-dir: [TARGET/certs.d]`},
	{name: "k3s-2", version: 3, only: 2, difference: "k3s and RKE2 rewrite", want: `
		pod-infra-container-image: rancher/mirrored-pause:3.6
		containerd-endpoint: unix:///run/k3s/containerd/containerd.sock
		selinux: null
		streaming-bind-addr: 127.0.0.1:10010
		cni-bin-dir: [/var/lib/rancher/k3s/data/cni]
		cni-conf-dir: /var/lib/rancher/k3s/agent/etc/cni/net.d
		containerd-hosts-dir: [/var/lib/rancher/k3s/agent/etc/containerd/certs.d]
		runtime-handlers: {runhcs-wcow-process: {type: io.containerd.runhcs.v1}}`},
	{name: "kind", version: 2, dropped: "tolerate_missing_hugepages_controller", want: `
		pod-infra-container-image: registry.k8s.io/pause:3.10
		discard-unpacked-layers: true
		runtime-handlers: {runc: {base-runtime-spec: NODE/base-spec.json}, test-handler: {base-runtime-spec: NODE/base-spec.json}}`},
	{name: "kubespray", version: 2, want: `
		pod-infra-container-image: registry.k8s.io/pause:3.9
		max-log-line-size: "0"
		unprivileged-ports: false
		unprivileged-ping: false
		containerd-hosts-dir: [TARGET/certs.d]
		global-credentials-file: TARGET/credentials.json
		runtime-handlers: {runc: {binary: /usr/local/bin/runc, base-runtime-spec: NODE/base-spec.json}, kata-qemu: {type: io.containerd.kata-qemu.v2}}`},
	{name: "nvidia-in-place", version: 2, want: `
		pod-infra-container-image: registry.k8s.io/pause:3.9
		default-runtime-handler: nvidia
		runtime-handlers: {nvidia: {binary: /usr/bin/nvidia-container-runtime, container-annotations: [cdi.k8s.io/*]}}`},
	{name: "nvidia-import", version: 2, needsLoader: true, want: `
		pod-infra-container-image: registry.k8s.io/pause:3.9
		runtime-handlers: {nvidia: {binary: /usr/bin/nvidia-container-runtime}}`,
		wantOn:    map[int]string{2: "device-ownership-from-security-context: true"},
		droppedOn: map[int]string{1: "device_ownership_from_security_context"}},
	{name: "version-1", version: 1, needsLoader: true, want: `
		pod-infra-container-image: registry.k8s.io/pause:3.2
		cni-bin-dir: [/usr/lib/cni]`},
	{name: "version-4", version: 4, only: 2, want: "containerd-endpoint: unix:///run/other/containerd.sock"},
	{name: "everything-1", version: 2, only: 1, difference: "no longer under io.containerd.runtime.v1.linux",
		dropped: "disable_cgroup enable_tls_streaming stream_server_address containerd.runtimes.runc.options.SystemdCgroup", want: `
		pod-infra-container-image: registry.k8s.io/pause:3.9
		containerd-snapshotter: native
		containerd-hosts-dir: [TARGET/certs.d]
		default-runtime-handler: default
		runtime-handlers: {default: {binary: /usr/bin/crun, options: {Root: /run/crun, NoPivotRoot: true}},
		  untrusted: {type: io.containerd.kata.v2, privileged-without-host-devices: true}}`},
	{name: "everything-2", version: 3, only: 2, difference: "stays cgroupfs", dropped: `
		stream_idle_timeout max_container_log_line_size disable_apparmor unset_seccomp_profile cni.max_conf_num
		containerd.runtimes.Own_other containerd.runtimes.Own_runc.options.Bogus containerd.runtimes.kata.options.Debug
		containerd.runtimes.kata.sandboxer containerd.runtimes.kata.cni_conf_dir
		max_concurrent_downloads runtime_platforms.spin.platform registry.headers nri.plugin_path`, want: `
		cgroup-driver: cgroupfs
		streaming-bind-addr: "[::1]:10011"
		device-ownership-from-security-context: true
		ignore-image-volumes: true
		unprivileged-ports: false
		unprivileged-ping: false
		cdi-spec-dirs: [/opt/cdi]
		cni-conf-dir: /etc/pods
		containerd-snapshotter: native
		image-pull-progress-deadline: 1m30s
		pod-infra-container-image: registry.k8s.io/pause:3.9
		pinned-images: [example.com/agent:1]
		containerd-hosts-dir: [/etc/mirrors]
		nri-socket: /run/own/nri.sock
		runtime-handlers: {"": {cgroup-writable: true, options: {Root: /run/own, IoUid: 7}},
		  spin: {type: io.containerd.spin.v2, snapshotter: overlayfs, options: {SystemdCgroup: false, limits: {stacks: 4}}},
		  kata: {type: io.containerd.kata.v2, runtime-path: /opt/kata/bin/containerd-shim-kata-v2, snapshotter: devmapper,
		    privileged-without-host-devices: true, privileged-without-host-devices-all-devices-allowed: true,
		    pod-annotations: [io.katacontainers.*], options: {ConfigPath: /etc/kata.toml}}}`},
}

// copyNode puts a node's files, and those that all share, in a new directory. It returns the main file.
func copyNode(t *testing.T, name string) string {
	t.Helper()
	dir := t.TempDir()
	for _, source := range []fs.FS{os.DirFS("testdata/shared"), os.DirFS(filepath.Join("testdata", name))} {
		require.NoError(t, fs.WalkDir(source, ".", func(path string, entry fs.DirEntry, err error) error {
			if err != nil || entry.IsDir() {
				return err
			}
			content, err := fs.ReadFile(source, path)
			write(t, File{Path: filepath.Join(dir, path), Content: []byte(strings.ReplaceAll(string(content), "NODE", dir)), Mode: 0o644})
			return err
		}))
	}
	return filepath.Join(dir, "config.toml")
}

// check converts the node with a containerd of the given major version.
func (n node) check(t *testing.T, binary string, major int) {
	from, target := Containerd{Binary: binary, ConfigFile: copyNode(t, n.name)}, newTarget(t, config.Containerd)
	result, err := FromContainerd(t.Context(), from, target)
	require.NoError(t, err)
	install(t, result, target)
	want := strings.NewReplacer("NODE", filepath.Dir(from.ConfigFile), "TARGET", filepath.Dir(target.ConfigFile)).Replace(n.want)
	assertSettings(t, result, fromAnyPlugin, fromPlugin[major], want, n.wantOn[major])
	assert.ElementsMatch(t, strings.Fields(n.dropped+" "+n.droppedOn[major]), droppedNames(result))
	assert.Contains(t, differences(result), n.difference)

	target = newTarget(t, config.Docker)
	result, err = FromContainerd(t.Context(), from, target)
	require.NoError(t, err)
	install(t, result, target)
}
