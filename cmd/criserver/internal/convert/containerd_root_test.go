//go:build root

package convert

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/internal/config"
)

// realContainerd is a binary, which these tests only ask to print its configuration.
type realContainerd struct {
	binary string
	major  int
	// version is the latest of config.toml that it reads.
	version int
}

// eachContainerd runs a test with the distribution's containerd, and with the latest.
func eachContainerd(t *testing.T, test func(*testing.T, realContainerd)) {
	dir, err := exec.CommandContext(t.Context(), "../../../../test/tools/install", "containerd").Output()
	require.NoError(t, err)
	for name, binary := range map[string]string{"system": "containerd", "latest": filepath.Join(strings.TrimSpace(string(dir)), "containerd")} {
		t.Run(name, func(t *testing.T) {
			defaults, err := Containerd{Binary: binary}.print(t.Context(), "config", "default")
			require.NoError(t, err)
			test(t, realContainerd{binary, min(defaults.Version-1, 2), defaults.Version})
		})
	}
}

func (c realContainerd) convert(t *testing.T, file string) (*Result, error) {
	return FromContainerd(t.Context(), Containerd{Binary: c.binary, ConfigFile: file}, Target{Backend: config.Containerd, ConfigFile: config.DefaultFile})
}

func (c realContainerd) reads(n node) bool {
	return n.version <= c.version && (n.only == 0 || n.only == c.major)
}

func TestNodesOnRealContainerd(t *testing.T) {
	eachContainerd(t, func(t *testing.T, c realContainerd) {
		for _, n := range nodes {
			if c.reads(n) {
				t.Run(n.name, func(t *testing.T) { n.check(t, c.binary, c.major) })
			}
		}
	})
}

func TestRealDefaultsMakeNoNoise(t *testing.T) {
	eachContainerd(t, func(t *testing.T, c realContainerd) {
		withNoFile, err := c.convert(t, filepath.Join(t.TempDir(), "absent.toml"))
		require.NoError(t, err)
		assert.Empty(t, withNoFile.Dropped)

		printed, err := exec.CommandContext(t.Context(), c.binary, "config", "default").Output()
		require.NoError(t, err)
		withEveryKey, err := c.convert(t, configWith(t, strings.ReplaceAll(string(printed), "/etc/containerd/conf.d", t.TempDir())))
		require.NoError(t, err)
		assert.Equal(t, withNoFile, withEveryKey)
	})
}

// A node that was upgraded keeps the file that its first containerd printed.
func TestOlderDefaultsMakeNoNoise(t *testing.T) {
	printed, err := exec.CommandContext(t.Context(), "containerd", "config", "default").Output()
	require.NoError(t, err)
	eachContainerd(t, func(t *testing.T, c realContainerd) {
		result, err := c.convert(t, configWith(t, string(printed)))
		require.NoError(t, err)
		assert.Empty(t, result.Dropped)
	})
}

func TestTableHasEveryRealKey(t *testing.T) {
	eachContainerd(t, func(t *testing.T, c realContainerd) {
		defaults, err := Containerd{Binary: c.binary}.print(t.Context(), "config", "default")
		require.NoError(t, err)
		require.NotEmpty(t, defaults.settings())
		for _, s := range defaults.settings() {
			assert.NotNil(t, findKey(s.path), dotted(s.path...))
		}
	})
}

func TestKeyThatRealContainerdIgnoresIsNamed(t *testing.T) {
	eachContainerd(t, func(t *testing.T, c realContainerd) {
		key := map[int]string{1: "enable_criu", 2: "disable_cgroup"}[c.major]
		result, err := c.convert(t, configWith(t, "version = 2\n[plugins.'"+criSection+"']\n"+key+" = true\n"))
		require.NoError(t, err)
		require.Equal(t, []string{key}, droppedNames(result))
		assert.Contains(t, result.Dropped[0].Reason, "containerd does not apply it either")
	})
}

func TestFilesAsPeopleSaveThem(t *testing.T) {
	eachContainerd(t, func(t *testing.T, c realContainerd) {
		file := copyNode(t, "kind")
		want, err := c.convert(t, file)
		require.NoError(t, err)
		clean, err := os.ReadFile(file)
		require.NoError(t, err)
		for name, content := range map[string]string{
			"CRLF":            strings.ReplaceAll(string(clean), "\n", "\r\n"),
			"blank lines":     "\n" + strings.ReplaceAll(string(clean), "\n", " \t\n\n"),
			"byte-order mark": byteOrderMark + string(clean),
		} {
			got, err := c.convert(t, configWith(t, content))
			if name == "byte-order mark" && err != nil && c.major == 2 {
				assert.ErrorContains(t, err, name)
			} else if assert.NoError(t, err, name) {
				assert.Equal(t, want, got, name)
			}
		}
	})
}

func TestRealContainerdLoadsTheDisabledPlugin(t *testing.T) {
	eachContainerd(t, func(t *testing.T, c realContainerd) {
		files := map[string]string{"no file": filepath.Join(t.TempDir(), "config.toml")}
		for _, n := range nodes {
			if c.reads(n) {
				files[n.name] = copyNode(t, n.name)
			}
		}
		for name, e := range edits {
			if isRefused := name == "version 3" && c.major == 1 || name == "a byte-order mark" && c.major == 2; !isRefused {
				files[name] = e.prepare(t)
			}
		}
		for name, file := range files {
			t.Run(name, func(t *testing.T) {
				from := Containerd{Binary: c.binary, ConfigFile: file}
				disable(t, from)
				loaded, err := from.print(t.Context(), "--config", file, "config", "dump")
				require.NoError(t, err)
				if c.major == 1 { // It prints only the plugins that it would start.
					assert.NotContains(t, loaded.Plugins, criSection)
				} else {
					assert.Contains(t, loaded.Disabled, criSection)
				}
				assert.NotContains(t, loaded.Required, criSection)
				assert.NotContains(t, loaded.Required, shortName)
				_, err = c.convert(t, file)
				assert.ErrorIs(t, err, ErrPluginOff)
			})
		}
	})
}
