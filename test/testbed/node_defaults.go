package testbed

import "os"

// DefaultSettings makes the node as it is after an install. The server has no flags, its configuration file names
// only the backend, and there is no CNI configuration. Add-ons may write to /opt, /lib and /usr/libexec.
func DefaultSettings() Option {
	return func(s *suite) { s.defaultSettings = true }
}

// coverAddOnPaths keeps /opt/cni, /lib/modules and /usr/libexec/kubernetes off the host, and hides the host's plugins.
func coverAddOnPaths(scratch string) error {
	for _, dir := range []string{"/opt", "/lib", "/usr/libexec"} {
		if err := mountOverlay(scratch, dir); err != nil {
			return err
		}
	}
	return os.RemoveAll("/opt/cni")
}

func startDefaultServer() (*serverProgram, error) {
	if err := writeFile("/etc/criserver/config.yaml", "backend: "+Backend()+"\n"); err != nil {
		return nil, err
	}
	s, err := newServerProgram(serverName, "/run/criserver/criserver.sock")
	if err != nil {
		return nil, err
	}
	s.defaults = nil
	return s, s.restartAs(s.launchWith(nil))
}
