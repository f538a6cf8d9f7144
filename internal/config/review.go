package config

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
)

// review checks what no one key shows, once all are set.
func (l *loading) review() (err error) {
	config := l.config
	if host := os.Getenv("DOCKER_HOST"); host != "" && config.Backend == Docker && !l.isSet("docker-endpoint") {
		if config.DockerEndpoint, err = parseSocket(host); err != nil {
			return fmt.Errorf("DOCKER_HOST: %w", err)
		}
	}
	if config.Backend == Docker && config.NRISocket != "" {
		return l.refuse("nri-socket", errors.New("NRI plugins need the containerd backend"))
	}
	if config.Backend == Containerd && config.AdoptPods {
		return l.refuse("adopt-pods", errors.New("cri-dockerd's pods run on Docker, and only the docker backend can adopt them (criserver migrate restarts them on containerd)"))
	}
	if len(config.CNIBinDirs) == 0 {
		return l.refuse("cni-bin-dir", errors.New("name at least one directory"))
	}
	// containerd's config_path separates its directories with colons.
	var hostsDirs []string
	for _, dirs := range config.ContainerdHostsDirs {
		hostsDirs = append(hostsDirs, filepath.SplitList(dirs)...)
	}
	config.ContainerdHostsDirs = hostsDirs
	if config.Pprof && config.MetricsAddress == "" {
		return l.refuse("pprof", errors.New("it is served on the metrics listener: set metrics-bind-addr too"))
	}
	if l.isSet("pod-infra-container-image") {
		config.FormerPauseImage = ""
	}
	l.warnOfOtherBackend()
	return l.reviewHandlers()
}

func (l *loading) isSet(key string) bool { return l.settings.Changed(key) || l.origins[key] != "" }

// refuse places an error at the file and line that set a key.
func (l *loading) refuse(key string, err error) error {
	if origin := l.origins[key]; origin != "" {
		key = origin + ": " + key
	}
	return fmt.Errorf("%s: %w", key, err)
}

func (l *loading) warnOfOtherBackend() {
	for backend, names := range usedOnlyBy {
		for _, name := range slices.Sorted(slices.Values(names)) {
			if flag := l.settings.Lookup(name); backend == l.config.Backend || flag.Value.String() == flag.DefValue {
				continue
			}
			warning := fmt.Sprintf("%s has no effect on the %s backend", name, l.config.Backend)
			if instead := onDocker[name]; instead != "" {
				warning += ": " + instead
			}
			l.config.Warnings = append(l.config.Warnings, warning)
		}
	}
}
