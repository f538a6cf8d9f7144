package cluster

import (
	"maps"
	"os"
	"path"
	"path/filepath"
	"strings"

	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/test/testbed"
)

// kubeadmImages maps the last part of each image's name, such as "etcd", to its whole reference.
func (c *cluster) kubeadmImages() map[string]string {
	images := map[string]string{}
	for _, ref := range sh(c.controlPlane, "kubeadm config images list --kubernetes-version="+c.kubernetesVersion()) {
		name, _, _ := strings.Cut(path.Base(ref), ":")
		images[name] = ref
	}
	return images
}

// pushImages serves the real programs under the names that kubeadm pulls, and the network add-on's image.
func (c *cluster) pushImages() {
	refs := c.kubeadmImages()
	push := func(name string, spec testbed.ImageSpec) {
		_, repositoryAndTag, found := strings.Cut(refs[name], "/")
		require.True(c.t, found, "kubeadm lists no image %s", name)
		spec.Config.Env = []string{"PATH=/usr/local/bin:/usr/sbin:/bin"}
		c.registry.Push(repositoryAndTag, spec)
	}
	// They go on top of busybox, because conda-forge's builds need the dynamic loader.
	for _, name := range []string{"etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler"} {
		push(name, testbed.ImageSpec{Files: c.program(name, "/usr/local/bin")})
	}
	proxy := c.program("kube-proxy", "/usr/local/bin")
	maps.Copy(proxy, c.iptables())
	push("kube-proxy", testbed.ImageSpec{Files: proxy})
	// Preflight pulls CoreDNS even where it is not deployed.
	push("coredns", testbed.ImageSpec{Scratch: true})

	network := c.program("kubectl", "/bin")
	for _, name := range []string{"agent", "plugin", "10-routed.conflist"} {
		network["/"+name] = c.file(filepath.Join("testdata/network", name))
	}
	c.registry.Push("network:latest", testbed.ImageSpec{Files: network})
}

func (c *cluster) program(name, dir string) map[string]testbed.File {
	files, err := testbed.ProgramFiles(name, path.Join(dir, name))
	require.NoError(c.t, err)
	return files
}

func (c *cluster) file(path string) testbed.File {
	content, err := os.ReadFile(path)
	require.NoError(c.t, err)
	return testbed.File{Content: string(content)}
}

// iptables is the node's own, so that kube-proxy uses the same kernel interface as kubelet and the CNI plugins.
func (c *cluster) iptables() map[string]testbed.File {
	files := c.program("iptables", "/usr/sbin")
	files["/usr/sbin/iptables-save"] = testbed.File{Symlink: "iptables"}
	files["/usr/sbin/iptables-restore"] = testbed.File{Symlink: "iptables"}
	// It loads its extensions as it needs them, and the one that spreads connections needs libm.
	for _, path := range sh(c.controlPlane, "ls /usr/lib/*/xtables/*.so /usr/lib/*/libm.so.6") {
		files[path] = c.file(path)
	}
	return files
}
