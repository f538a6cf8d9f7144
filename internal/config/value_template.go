package config

import "github.com/criserver/criserver/internal/cniconf"

// parseCNITemplate tries the template now. Its first real use comes only when the node joins a cluster.
func parseCNITemplate(given string) (string, error) {
	path, err := parsePath(given)
	if err == nil {
		_, err = cniconf.Template(path).Sample()
	}
	return path, err
}
