package config

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/spf13/pflag"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// configTree is a directory with config.yaml and config.d, and a loader for it.
type configTree struct {
	*Loader
	t   *testing.T
	dir string
}

func newConfigTree(t *testing.T, files map[string]string, args ...string) configTree {
	flags := pflag.NewFlagSet("criserver", pflag.ContinueOnError)
	tree := configTree{Bind(flags), t, t.TempDir()}
	require.NoError(t, os.Mkdir(filepath.Join(tree.dir, "config.d"), 0o700))
	for name, content := range files {
		tree.write(name, content)
	}
	require.NoError(t, flags.Parse(append([]string{"--config", filepath.Join(tree.dir, "config.yaml")}, args...)))
	return tree
}

func (c configTree) write(name, content string) {
	require.NoError(c.t, os.WriteFile(filepath.Join(c.dir, name), []byte(content), 0o600))
}

func (c configTree) mustLoad() *Config {
	c.t.Helper()
	config, err := c.Load()
	require.NoError(c.t, err)
	return config
}

func binaries(config *Config) map[string]string {
	found := map[string]string{}
	for name, handler := range config.RuntimeHandlers {
		found[name] = handler.Binary
	}
	return found
}

func TestDropInsComeInOrderAndMergeHandlers(t *testing.T) {
	files := map[string]string{
		"config.yaml":          "backend: containerd\nlog-level: warn\ncni-bin-dir: [/main]\nruntime-handlers: {a: /main/a, b: /main/b}",
		"config.d/10-one.yaml": "log-level: debug\ncni-bin-dir: [/one]\nruntime-handlers: {b: /one/b, c: /one/c}",
		"config.d/20-two.YML":  "\ufefflog-level: error\r\nruntime-handlers:\r\n  d: /two/d\r\n",
		"config.d/30-nil.yaml": "runtime-handlers:\n",
		"config.d/.#lock.yaml": "not: read",
		"config.d/40.yaml.old": "not: read",
	}
	tree := newConfigTree(t, files)
	config := tree.mustLoad()
	assert.Equal(t, "error", config.LogLevel)
	assert.Equal(t, []string{"/one"}, config.CNIBinDirs)
	assert.Equal(t, map[string]string{"a": "/main/a", "b": "/one/b", "c": "/one/c", "d": "/two/d"}, binaries(config))
	assert.Equal(t, []string{tree.dir + "/config.d/40.yaml.old is not read, because its name does not end in .yaml"}, config.Warnings)

	config = newConfigTree(t, files, "--log-level=info", "--runtime-handlers=c=/flag/c").mustLoad()
	assert.Equal(t, "info", config.LogLevel)
	assert.Equal(t, map[string]string{"b": "/one/b", "c": "/flag/c", "d": "/two/d"}, binaries(config))

	assert.Equal(t, "warn", newConfigTree(t, files, "--config-dir=").mustLoad().LogLevel)
	assert.Equal(t, "info", newConfigTree(t, files, "--config=").mustLoad().LogLevel)
	assert.Equal(t, "error", newConfigTree(t, nil, "--config=", "--backend=containerd", "--config-dir="+tree.dir+"/config.d").mustLoad().LogLevel)
}

func TestABadDropInIsNamedWithItsLine(t *testing.T) {
	for content, want := range map[string]string{
		"\nlog-levels: debug":                  `config.d/bad.yaml:2: unknown key "log-levels"`,
		"runtime-handlers:\n  a: b\n  B_: c":   `config.d/bad.yaml:3: runtime-handlers: "B_" cannot be`,
		"log-level: info\ncni-bin-dir: []":     `config.d/bad.yaml:2: cni-bin-dir: name at least one`,
		"log-level: info\n\tlog-format: json ": `config.d/bad.yaml: not valid YAML: line 2`,
	} {
		_, err := newConfigTree(t, map[string]string{"config.yaml": "cni-bin-dir: [/a]", "config.d/bad.yaml": content}).Load()
		assert.ErrorContains(t, err, want)
	}
}

func TestDropInsThatEveryoneCanWriteAreRefused(t *testing.T) {
	for _, name := range []string{"config.d", "config.d/a.yaml"} {
		tree := newConfigTree(t, map[string]string{"config.yaml": "", "config.d/a.yaml": ""})
		require.NoError(t, os.Chmod(filepath.Join(tree.dir, name), 0o777))
		_, err := tree.Load()
		assert.ErrorContains(t, err, name+" is writable by everyone")
	}
}

func TestEachLoadStartsAnew(t *testing.T) {
	tree := newConfigTree(t, map[string]string{"config.yaml": "log-level: debug\nruntime-handlers: {a: /a}"},
		"--backend=containerd", "--cni-bin-dir=/x", "--cni-bin-dir=/y", "--pprof", "--metrics-bind-addr=127.0.0.1:1")
	first := tree.mustLoad()
	tree.write("config.yaml", "cni-timeout: 1m\npinned-images: [a*]\nruntime-handlers: {b: /b}")
	second := tree.mustLoad()
	assert.Equal(t, []string{"/x", "/y"}, second.CNIBinDirs)
	assert.Equal(t, map[string]string{"a": "/a"}, binaries(first), "a running server still uses it")

	effective, needRestart := first.Reloaded(second)
	assert.Equal(t, []string{"cni-timeout"}, needRestart)
	assert.Equal(t, first.CNITimeout, effective.CNITimeout)
	assert.Equal(t, "info", effective.LogLevel, "a key that was removed is back at its default")
	assert.Equal(t, []string{"a*"}, effective.PinnedImages)
	assert.Equal(t, map[string]string{"b": "/b"}, binaries(effective))
}
