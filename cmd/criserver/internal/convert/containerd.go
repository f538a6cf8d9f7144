package convert

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"maps"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/containerd/containerd/v2/defaults"

	"github.com/criserver/criserver/internal/config"
)

// FromContainerd converts the settings of containerd's CRI plugin. It runs the binary to read them, and starts no daemon.
// If the plugin is disabled, the error is ErrPluginOff.
func FromContainerd(ctx context.Context, from Containerd, target Target) (*Result, error) {
	d, err := newDraft(target)
	if err != nil {
		return nil, err
	}
	state, err := from.load(ctx)
	if err != nil {
		return nil, err
	}
	p, err := state.plugin()
	if err != nil {
		return nil, err
	}
	d.differsFromPlugin(state)
	d.convertContainers(p)
	d.convertNetwork(p)
	d.convertImages(p)
	d.convertStreaming(p)
	d.convertNRI(p)
	if err := cmp.Or(d.convertAddress(from, state), d.convertRuntimes(p), d.convertLogins(p.Registry), d.convertHosts(p.Registry, state.isV1())); err != nil {
		return nil, err
	}
	d.dropTheRest(state)
	return d.finish("containerd's CRI plugin")
}

// convertAddress is for Docker too, where criserver looks on that socket for pods that the plugin has left.
func (d *draft) convertAddress(from Containerd, state *pluginState) error {
	address := cmp.Or(from.Address, show(state.effective.Plugins[grpcSection]["address"]), state.effective.GRPC.Address, defaults.DefaultAddress)
	if err := d.set("containerd-endpoint", fromRoot(config.SocketPath(address))); err != nil {
		return fmt.Errorf("containerd's address: %w", err)
	}
	return nil
}

func (d *draft) convertContainers(p *plugin) {
	// The plugin only warns if it is to label containers and the kernel cannot, as with auto.
	if !p.SELinux {
		d.settings["selinux"] = config.SELinuxOff
	}
	d.settings["device-ownership-from-security-context"] = strconv.FormatBool(p.DeviceOwnership)
	d.carry("max_container_log_line_size", "max-log-line-size", strconv.FormatInt(max(p.MaxLogLineSize, 0), 10))
	if len(p.CDISpecDirs) > 0 {
		d.carry("cdi_spec_dirs", "cdi-spec-dirs", pathList(p.CDISpecDirs))
	}
	if !d.onDocker() {
		d.settings["ignore-image-volumes"] = strconv.FormatBool(p.IgnoreImageVolumes)
	}
}

func (d *draft) convertNetwork(p *plugin) {
	// 2.1 has both keys, and bin_dirs keeps its default when bin_dir is set.
	if p.CNI.BinDir != "" {
		d.carryCNIBinDirs("cni.bin_dir", []string{p.CNI.BinDir})
	} else {
		d.carryCNIBinDirs("cni.bin_dirs", p.CNI.BinDirs)
	}
	if p.CNI.ConfDir != "" {
		d.carry("cni.conf_dir", "cni-conf-dir", fromRoot(p.CNI.ConfDir))
	}
	if p.CNI.ConfTemplate != "" {
		d.carry("cni.conf_template", "cni-conf-template", fromRoot(p.CNI.ConfTemplate))
		d.differs("The plugin's 10-containerd-net.conflist stays the pod network: delete it to have the template used again.")
	}
	d.settings["unprivileged-ports"] = strconv.FormatBool(p.UnprivilegedPorts)
	d.settings["unprivileged-ping"] = strconv.FormatBool(p.UnprivilegedICMP)
}

// pluginPullTimeout is the plugin's default, where it has a limit.
const pluginPullTimeout = "5m"

func (d *draft) convertImages(p *plugin) {
	if image := cmp.Or(p.SandboxImage, p.PinnedImages["sandbox"]); image != "" {
		d.carry("sandbox_image", "pod-infra-container-image", image)
	}
	var pinned []string
	for _, name := range slices.Sorted(maps.Keys(p.PinnedImages)) {
		image := p.PinnedImages[name]
		if err := check("pinned-images", image); err != nil {
			d.drop(dotted("pinned_images", name), image, err.Error())
		} else if name != "sandbox" {
			pinned = append(pinned, image)
		}
	}
	d.settings["pinned-images"] = strings.Join(pinned, ",")
	if isZero(p.PullTimeout) {
		d.settings["image-pull-progress-deadline"] = pluginPullTimeout
		d.differs("A pull fails after %s with no progress, where the plugin would wait for ever.", pluginPullTimeout)
	} else {
		d.carry("image_pull_progress_timeout", "image-pull-progress-deadline", p.PullTimeout)
	}
	if d.onDocker() {
		return
	}
	if snapshotter := p.snapshotter(); snapshotter != defaults.DefaultSnapshotter {
		d.carry("snapshotter", "containerd-snapshotter", snapshotter)
	}
	d.settings["discard-unpacked-layers"] = strconv.FormatBool(p.DiscardLayers || p.Containerd.DiscardLayers)
}

func (p *plugin) snapshotter() string {
	return cmp.Or(p.Snapshotter, p.Containerd.Snapshotter, defaults.DefaultSnapshotter)
}

func (d *draft) convertStreaming(p *plugin) {
	const loopback = "127.0.0.1"
	host := p.StreamAddress
	switch {
	case host == "":
		host = loopback
		d.differs("The server for exec, attach and port-forward listens on loopback, and no longer on the node's address.")
	case p.StreamTLS && host != "localhost" && !net.ParseIP(host).IsLoopback():
		d.drop("stream_server_address", host, "criserver streams without TLS, so it stays on loopback, where kubelet reaches it")
		host = loopback
	}
	d.carry("stream_server_address", "streaming-bind-addr", net.JoinHostPort(host, cmp.Or(p.StreamPort, "0")))
}

func (d *draft) convertNRI(p *plugin) {
	switch {
	case p.NRI.Disable || p.NRI.Socket == "":
	case d.onDocker():
		d.differs("NRI plugins no longer adjust containers, since NRI needs the containerd backend.")
	default:
		d.carry("nri.socket_path", "nri-socket", fromRoot(p.NRI.Socket))
	}
}

func (d *draft) differsFromPlugin(state *pluginState) {
	d.differs("Agents that ask containerd's socket for CRI must be given criserver's, %s.", config.SocketPath(config.Default().Endpoint))
	d.differs("The CRI sections of config.toml no longer apply, so a runtime that an installer such as nvidia-ctk adds there must go in criserver's runtime-handlers.")
	if d.onDocker() {
		d.differs("Images are pulled again, since Docker does not see the plugin's: one that no registry has, such as the pause image on an " +
			"offline node, needs `docker load` first.")
		d.differs("Container IDs in a pod's status begin with docker://, and no longer with containerd://.")
		d.differs("Docker's daemon.json decides the mirrors, the runtimes and the cgroup driver, so a kubelet older than 1.31 needs Docker's cgroupDriver.")
		d.differs(`Every pod ends when Docker restarts, unless daemon.json has "live-restore": true.`)
	} else {
		d.differs("Most pods get their pause container only after their first container has started, unless pause is always.")
		d.differsOnContainerd()
	}
	if dir := show(state.effective.Plugins[verifierSection]["bin_dir"]); dir != "" {
		if verifiers, _ := os.ReadDir(fromRoot(dir)); len(verifiers) > 0 {
			d.differs("The image verifiers in %s no longer check pulls, since only containerd's transfer service runs them.", dir)
		}
	}
	if len(state.files) > 0 && isGeneratedByK3s(state.files[0]) {
		d.differs("k3s and RKE2 rewrite %s as they start, and run no containerd of their own once they are given another "+
			"container-runtime-endpoint, so containerd needs a unit of its own.", state.files[0].path)
	}
}

func isGeneratedByK3s(file configFile) bool {
	return bytes.Contains(file.content, []byte("File generated by k3s")) || bytes.Contains(file.content, []byte("File generated by rke2"))
}
