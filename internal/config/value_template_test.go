package config

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestCNITemplateIsTriedWhenItLoads(t *testing.T) {
	template := filepath.Join(t.TempDir(), "pods.tmpl")
	file := "backend: containerd\ncni-conf-template: " + template
	_, err := load(t, file)
	require.ErrorContains(t, err, "config.yaml:2: cni-conf-template: read the CNI template")

	require.NoError(t, os.WriteFile(template, []byte("{\n\n{{.Subnet}}"), 0o600))
	_, err = load(t, file)
	require.ErrorContains(t, err, "config.yaml:2: cni-conf-template: template: "+template+":3")

	require.NoError(t, os.WriteFile(template, []byte(`{"name": "pods", "type": "ptp", "subnet": "{{.PodCIDR}}"}`), 0o600))
	assert.Equal(t, template, mustLoad(t, file).CNIConfTemplate)
}
