// Package kubelet reads the settings of a running kubelet, and works out the edits that give it another CRI endpoint.
package kubelet

import (
	"cmp"
	"fmt"
	"net"
	"path/filepath"
	"slices"
	"strconv"

	"go.yaml.in/yaml/v3"

	"github.com/criserver/criserver/cmd/criserver/internal/migrate/node"
)

const (
	// DefaultEndpoint is kubelet's own default.
	DefaultEndpoint  = "unix:///run/containerd/containerd.sock"
	defaultDirectory = "/var/lib/kubelet"

	endpointFlag = "container-runtime-endpoint"
	endpointKey  = "containerRuntimeEndpoint"
	imageFlag    = "image-service-endpoint"
	imageKey     = "imageServiceEndpoint"
)

// Kubelet is the settings that matter to a move.
type Kubelet struct {
	// Endpoint is spelt as it was given. Origin says where.
	Endpoint, Origin string
	// ImageEndpoint is "" unless kubelet is given one for its image service. ImageOrigin says where.
	ImageEndpoint, ImageOrigin string
	// Directory is --root-dir.
	Directory string
	// Kubeadm is set if kubeadm has set this kubelet up.
	Kubeadm bool
	// HealthAddress is "" if kubelet has no health port.
	HealthAddress string

	process node.Process
	// configFiles are in the order in which they apply. keyed is set if one of them names the endpoint.
	configFiles []string
	keyed       bool
}

type configuration struct {
	Endpoint      string  `yaml:"containerRuntimeEndpoint"`
	ImageEndpoint *string `yaml:"imageServiceEndpoint"`
	HealthAddress string  `yaml:"healthzBindAddress"`
	HealthPort    int     `yaml:"healthzPort"`
}

// Read combines the settings as kubelet does: a flag beats a drop-in, and that beats the main file.
func Read(files node.Files, process node.Process) (*Kubelet, error) {
	k := &Kubelet{
		Endpoint: DefaultEndpoint, Origin: "kubelet's default",
		Directory: process.PathFlag(defaultDirectory, "root-dir"), process: process,
	}
	if err := k.findConfigFiles(files); err != nil {
		return nil, err
	}
	config := configuration{HealthPort: 10248}
	for _, path := range k.configFiles {
		content, err := files.Read(path)
		if err != nil {
			return nil, err
		} else if content == nil {
			return nil, fmt.Errorf("kubelet's configuration %s does not exist, so kubelet could not start again (put it back)", path)
		}
		config.Endpoint, config.ImageEndpoint = "", nil
		if err := yaml.Unmarshal(content.Data, &config); err != nil {
			return nil, fmt.Errorf("kubelet's configuration %s: %w", path, err)
		}
		if config.Endpoint != "" {
			k.Endpoint, k.Origin, k.keyed = config.Endpoint, path, true
		}
		if config.ImageEndpoint != nil {
			k.ImageEndpoint, k.ImageOrigin = *config.ImageEndpoint, path
		}
	}
	if endpoint, given := process.Flag(endpointFlag); given {
		k.Endpoint, k.Origin = endpoint, "--"+endpointFlag
	}
	if endpoint, given := process.Flag(imageFlag); given {
		k.ImageEndpoint, k.ImageOrigin = endpoint, "--"+imageFlag
	}
	// kubeadm writes to the default directory even if kubelet has another.
	for _, dir := range []string{k.Directory, defaultDirectory} {
		flags, err := files.Read(filepath.Join(dir, "kubeadm-flags.env"))
		if err != nil {
			return nil, err
		}
		k.Kubeadm = k.Kubeadm || flags != nil
	}
	address, _ := process.Flag("healthz-bind-address")
	port, _ := process.Flag("healthz-port")
	if port = cmp.Or(port, strconv.Itoa(config.HealthPort)); port != "0" {
		k.HealthAddress = net.JoinHostPort(cmp.Or(address, config.HealthAddress, "127.0.0.1"), port)
	}
	return k, nil
}

// CheckImageService refuses an image service of its own. Those of SOCI and stargz pass each call on to the old server.
func (k *Kubelet) CheckImageService() error {
	if k.ImageEndpoint == "" || node.SameSocket(k.ImageEndpoint, k.Endpoint) {
		return nil
	}
	return fmt.Errorf("kubelet has a separate image service at %s, from %s, and must get its images from criserver (remove that flag or %s, and restart kubelet)",
		k.ImageEndpoint, k.ImageOrigin, imageKey)
}

func (k *Kubelet) findConfigFiles(files node.Files) error {
	if path := k.process.PathFlag("", "config"); path != "" {
		k.configFiles = []string{path}
	}
	dir := k.process.PathFlag("", "config-dir")
	if dir == "" {
		return nil
	}
	dropIns, err := dropInsUnder(files, dir)
	k.configFiles = append(k.configFiles, dropIns...)
	return err
}

// dropInsUnder walks a directory in kubelet's order.
func dropInsUnder(files node.Files, dir string) (dropIns []string, err error) {
	entries, err := files.Glob(filepath.Join(dir, "*"))
	if err != nil {
		return nil, err
	}
	slices.Sort(entries)
	for _, entry := range entries {
		below, err := dropInsUnder(files, entry)
		if err != nil {
			return nil, err
		}
		if len(below) == 0 && filepath.Ext(entry) == ".conf" {
			below = []string{entry}
		}
		dropIns = append(dropIns, below...)
	}
	return dropIns, nil
}
