package convert

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/internal/config"
)

// standIn is a containerd of a major version whose dump is the file as it is. containerd_root_test.go has the real ones.
func standIn(t *testing.T, major int) string {
	t.Helper()
	defaults, err := filepath.Abs(fmt.Sprintf("testdata/defaults-%d.toml", major))
	require.NoError(t, err)
	verb := map[int]string{1: "dump", 2: "migrate"}[major]
	return script(t, fmt.Sprintf(`case "$*" in "config default") cat %q ;; *"config %s") cat "$2" ;; *) exit 2 ;; esac`, defaults, verb))
}

func configWith(t *testing.T, content string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "config.toml")
	write(t, File{Path: path, Content: []byte(content), Mode: 0o644})
	return path
}

// convertSection converts a file of containerd 1.x that has these keys in its CRI section.
func convertSection(t *testing.T, target Target, keys string) (*Result, error) {
	t.Helper()
	file := configWith(t, fmt.Sprintf("version = 2\n[plugins.%q]\n%s", criSection, keys))
	return FromContainerd(t.Context(), Containerd{Binary: standIn(t, 1), ConfigFile: file}, target)
}

func TestNodes(t *testing.T) {
	for _, n := range nodes {
		if major := map[bool]int{false: 1, true: 2}[n.version > 2]; !n.needsLoader {
			t.Run(n.name, func(t *testing.T) { n.check(t, standIn(t, major), major) })
		}
	}
}

func TestMissingFileMeansDefaults(t *testing.T) {
	target := newTarget(t, config.Containerd)
	from := Containerd{Binary: standIn(t, 1), ConfigFile: filepath.Join(t.TempDir(), "absent.toml"), Address: "/run/own.sock"}
	result, err := FromContainerd(t.Context(), from, target)
	require.NoError(t, err)
	install(t, result, target)
	assertSettings(t, result, fromAnyPlugin, fromPlugin[1],
		"{cgroup-driver: cgroupfs, pod-infra-container-image: 'registry.k8s.io/pause:3.6', containerd-endpoint: 'unix:///run/own.sock'}")
	assert.Empty(t, result.Dropped)
	assert.Contains(t, differences(result), "where the plugin would wait for ever")
}

func TestPluginToDocker(t *testing.T) {
	for _, test := range []struct {
		node          string
		major         int
		want, dropped string
	}{
		{"kubespray", 1, `
			pod-infra-container-image: registry.k8s.io/pause:3.9
			max-log-line-size: "0"
			unprivileged-ports: false
			unprivileged-ping: false
			global-credentials-file: TARGET/credentials.json`, `
			containerd.runtimes.kata-qemu containerd.runtimes.runc.base_runtime_spec containerd.runtimes.runc.options.binaryName
			containerd.runtimes.runc.options.systemdCgroup registry.mirrors."docker.io".endpoint`},
		{"nvidia-in-place", 1, "{pod-infra-container-image: 'registry.k8s.io/pause:3.9', unprivileged-ports: false, unprivileged-ping: false}",
			"containerd.default_runtime_name containerd.runtimes.nvidia containerd.runtimes.runc.options.SystemdCgroup"},
		{"eks-al2023", 2, "pod-infra-container-image: localhost/kubernetes/pause", `
			discard_unpacked_layers registry.config_path containerd.runtimes.runc.base_runtime_spec
			containerd.runtimes.runc.options.BinaryName containerd.runtimes.runc.options.SystemdCgroup`},
	} {
		t.Run(test.node, func(t *testing.T) {
			target := newTarget(t, config.Docker)
			result, err := FromContainerd(t.Context(), Containerd{Binary: standIn(t, test.major), ConfigFile: copyNode(t, test.node)}, target)
			require.NoError(t, err)
			install(t, result, target)
			assertSettings(t, result, fromAnyPlugin, "{backend: docker, cgroup-driver: null}",
				strings.ReplaceAll(test.want, "TARGET", filepath.Dir(target.ConfigFile)))
			assert.ElementsMatch(t, strings.Fields(test.dropped), droppedNames(result))
			assert.Equal(t, test.major == 2, strings.Contains(differences(result), "NRI plugins no longer"))
		})
	}
}

func TestDroppedKeyHasItsValueAndReason(t *testing.T) {
	result, err := convertSection(t, newTarget(t, config.Containerd), `
		max_concurrent_downloads = 8
		of_a_later_release = ["a", "b"]
		registry.configs."example.com".bearer = "`+secret+`"`)
	require.NoError(t, err)
	assert.Equal(t, []Dropped{
		{"max_concurrent_downloads", "8", "these hold for one pull, and criserver's max-concurrent-downloads and download-range-size for the whole node"},
		{"of_a_later_release", "a, b", unknownKey},
		{`registry.configs."example.com".bearer`, "", unknownKey},
	}, result.Dropped)
}

func TestImageVerifiersAreNamed(t *testing.T) {
	dir := filepath.Dir(script(t, "exit 0"))
	result, err := convertSection(t, newTarget(t, config.Containerd), fmt.Sprintf("[plugins.%q]\nbin_dir = %q", verifierSection, dir))
	require.NoError(t, err)
	assert.Contains(t, differences(result), "The image verifiers in "+dir)
}

func TestPluginThatCannotBeMoved(t *testing.T) {
	for keys, want := range map[string]string{
		`containerd.runtimes.runc.base_runtime_spec = "/nonexistent.json"`: "containerd.runtimes.runc cannot be carried over until this is fixed",
		`containerd.default_runtime_name = "crun"`:                         `default_runtime_name is "crun", which is not among its runtimes`,
		`registry.mirrors."docker.io".endpoint = ["https://a b"]`:          `registry.mirrors."docker.io": endpoint 1 is not a URL`,
		`enable_selinux = "yes"`:                                           criSection,
	} {
		_, err := convertSection(t, newTarget(t, config.Containerd), keys)
		assert.ErrorContains(t, err, want, keys)
	}
}

func TestUnreadableConfiguration(t *testing.T) {
	const refusal = `[ "$1" = config ] && echo "version = 3" && exit; echo "a warning" >&2; echo "containerd: no good" >&2; exit 1`
	for name, test := range map[string]struct{ binary, content, want string }{
		"containerd refuses it": {refusal, "version = 9", "config migrate`: exit status 1: containerd: no good"},
		"bad syntax":            {refusal, "version = 3\n[plugins\n", "config.toml:2 is not valid TOML"},
		"a byte-order mark":     {refusal, byteOrderMark + "version = 3", "begins with a byte-order mark"},
		"UTF-16":                {refusal, "\xff\xfev\x00", "is not UTF-8 text"},
		"a missing import":      {refusal, `imports = ["absent.toml"]`, "absent.toml: no such file"},
		"another program":       {"exit 0", "version = 3", "printed no configuration"},
	} {
		from := Containerd{Binary: script(t, test.binary), ConfigFile: configWith(t, test.content)}
		_, err := FromContainerd(t.Context(), from, newTarget(t, config.Containerd))
		assert.ErrorContains(t, err, test.want, name)
	}
}

func TestDisabledPluginHasNoSettings(t *testing.T) {
	from := Containerd{Binary: standIn(t, 1), ConfigFile: configWith(t, fmt.Sprintf("version = 2\ndisabled_plugins = [%q]", criSection))}
	_, err := FromContainerd(t.Context(), from, newTarget(t, config.Containerd))
	assert.ErrorIs(t, err, ErrPluginOff)
}

func TestARuntimeThatContainerdIgnoresIsNamed(t *testing.T) {
	runtime := func(section, name string) string {
		return fmt.Sprintf("[plugins.%q.containerd.runtimes.%s]\nruntime_type = 'io.containerd.runc.v2'\n", section, name)
	}
	dump := configWith(t, "version = 3\n"+runtime(runtimeSection, "runc"))
	file := configWith(t, "version = 3\n"+runtime(criSection, "runc")+runtime(criSection, "nvidia"))
	result, err := FromContainerd(t.Context(), Containerd{Binary: script(t, "cat "+dump), ConfigFile: file}, newTarget(t, config.Containerd))
	require.NoError(t, err)
	require.Equal(t, []string{"containerd.runtimes.nvidia.runtime_type"}, droppedNames(result))
	assert.Contains(t, result.Dropped[0].Reason, "containerd does not apply it either")
}
