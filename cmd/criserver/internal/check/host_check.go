package check

import (
	"context"
	"os"
	"path/filepath"
	"strings"

	"github.com/moby/sys/mountinfo"
	"github.com/prometheus/procfs"

	"github.com/criserver/criserver/internal/spec/mounts"
)

func (r *Report) cni(ctx context.Context, node Node) {
	const check = "cni"
	ctx, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	network, err := node.Network(ctx)
	if network.Network != "" {
		r.ok(check, "network %q (CNI %s) from %s", network.Network, network.CNIVersion, network.File)
	}
	fix := "Install the cluster's network add-on, or put a valid configuration in " + node.Config.CNIConfDir + "."
	for _, plugin := range network.Plugins {
		if plugin.Path != "" {
			r.ok(check, "plugin %s is %s", plugin.Type, plugin.Path)
		} else {
			fix = "Install the plugin (the standard ones are in containernetworking-plugins), or add its directory to cni-bin-dir."
		}
	}
	if err != nil {
		r.add(check, Error, fix, "only host-network pods can run: %v", err)
	}
}

func (r *Report) forwarding(node Node) {
	const check = "ip-forwarding"
	const fix = "Run sysctl -w net.ipv4.ip_forward=1, and keep it in /etc/sysctl.d."
	switch setting, err := node.read("/proc/sys/net/ipv4/ip_forward"); {
	case err != nil:
		r.add(check, Warning, fix, "the setting cannot be read: %v", err)
	case strings.TrimSpace(setting) == "0":
		r.add(check, Warning, fix, "IPv4 forwarding is off: kubeadm refuses that, and pods reach nothing beyond this node unless a plugin turns it on")
	default:
		r.ok(check, "IPv4 forwarding is on")
	}
}

func (r *Report) propagation(node Node) {
	const check = "propagation"
	switch holder := mounts.Holding(node.mounts(), node.KubeletDir); {
	case holder.Mountpoint == "":
		r.add(check, Warning, "Mount /proc, and run this outside any chroot.", "the mount that holds %s was not found", node.KubeletDir)
	case strings.Contains(holder.Optional, "shared:"):
		r.ok(check, "%s is on a shared mount", node.KubeletDir)
	default:
		r.add(check, Warning, "Run mount --make-rshared "+holder.Mountpoint+", at every boot.",
			"%s is not on a shared mount, so CSI drivers and other pods that propagate mounts are refused", node.KubeletDir)
	}
}

func (r *Report) swap(node Node) {
	const check = "swap"
	var devices []*procfs.Swap
	if proc, err := procfs.NewFS(filepath.Join(node.Root, "proc")); err == nil {
		devices, _ = proc.Swaps() // A kernel without swap has no such file.
	}
	switch failSwapOn := node.kubeletConfig().FailSwapOn; {
	case len(devices) == 0:
		r.ok(check, "swap is off")
	case failSwapOn != nil && !*failSwapOn:
		r.ok(check, "swap is on, and kubelet is configured to accept it")
	default:
		r.add(check, Warning, "Run swapoff -a and take it out of /etc/fstab, or set failSwapOn: false for kubelet.", "swap is on, and by default kubelet then refuses to start")
	}
}

func (n Node) read(path string) (string, error) {
	text, err := os.ReadFile(filepath.Join(n.Root, path))
	return string(text), err
}

func (n Node) exists(path string) bool {
	_, err := os.Stat(filepath.Join(n.Root, path))
	return err == nil
}

// mounts is empty if the table cannot be read. Each caller then reports the mount that it was looking for as missing.
func (n Node) mounts() []*mountinfo.Info {
	table, _ := n.read("/proc/self/mountinfo")
	parsed, _ := mountinfo.GetMountsFromReader(strings.NewReader(table), nil)
	return parsed
}
