package config

import (
	"encoding/json"
	"math"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"
	"unicode/utf16"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"github.com/spf13/pflag"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// load reads a file named config.yaml and a command line.
func load(t *testing.T, file string, args ...string) (*Config, error) {
	t.Helper()
	name := filepath.Join(t.TempDir(), "config.yaml")
	require.NoError(t, os.WriteFile(name, []byte(file), 0o600))
	flags := pflag.NewFlagSet("criserver", pflag.ContinueOnError)
	loader := Bind(flags)
	if err := flags.Parse(append([]string{"--config", name}, args...)); err != nil {
		return nil, ExplainFlagError(flags, err)
	}
	return loader.Load()
}

func mustLoad(t *testing.T, file string, args ...string) *Config {
	t.Helper()
	config, err := load(t, file, args...)
	require.NoError(t, err)
	return config
}

func printed(t *testing.T, config *Config) string {
	t.Helper()
	text, err := config.YAML()
	require.NoError(t, err)
	return string(text)
}

func repositoryFile(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join("../..", path))
	require.NoError(t, err)
	return string(text)
}

func TestMain(m *testing.M) {
	if err := os.Unsetenv("DOCKER_HOST"); err != nil {
		panic(err)
	}
	os.Exit(m.Run())
}

const sample = `backend: containerd
cni-bin-dir:
  - /one
  - /with, comma
cni-timeout: 90s
create-missing-host-paths: true
disk-usage-budget: 0.05
docker-log-spool-size: 2097152
runtime-handlers:
  crun:
    binary: /usr/bin/crun
  kata:
    type: io.containerd.kata.v2
    snapshotter: devmapper
`

func TestFileIsRead(t *testing.T) {
	config := mustLoad(t, sample)
	assert.Equal(t, Containerd, config.Backend)
	assert.Equal(t, []string{"/one", "/with, comma"}, config.CNIBinDirs)
	assert.Equal(t, 90*time.Second, config.CNITimeout)
	assert.True(t, config.CreateMissingHostPaths)
	assert.InDelta(t, 0.05, config.DiskUsageBudget, 1e-9)
	assert.EqualValues(t, 2<<20, config.DockerSpoolSize)
	assert.Equal(t, map[string]Handler{
		"crun": {Binary: "/usr/bin/crun"},
		"kata": {Type: "io.containerd.kata.v2", Snapshotter: "devmapper"},
	}, config.RuntimeHandlers)
	assert.Equal(t, "/etc/cni/net.d", config.CNIConfDir, "an absent key keeps its default")
	assert.Equal(t, []string{"docker-log-spool-size has no effect on the containerd backend"}, config.Warnings)
}

func TestFlagBeatsFileEvenAtItsDefault(t *testing.T) {
	config := mustLoad(t, sample, "--backend=docker", "--create-missing-host-paths=false", "--cni-timeout=4m",
		"--cni-bin-dir=/a, /b", "--cni-bin-dir=/c", "--runtime-handlers=runsc=io.containerd.runsc.v1,youki=youki,=/opt/runc.new")
	assert.Equal(t, Docker, config.Backend)
	assert.False(t, config.CreateMissingHostPaths)
	assert.Equal(t, 4*time.Minute, config.CNITimeout)
	assert.Equal(t, []string{"/a", "/b", "/c"}, config.CNIBinDirs)
	assert.Equal(t, map[string]Handler{
		"runsc": {Type: "io.containerd.runsc.v1"}, "youki": {Binary: "youki"}, "": {Binary: "/opt/runc.new"},
	}, config.RuntimeHandlers)
}

func TestHostPathTreesCanBeReplacedOrEmptied(t *testing.T) {
	assert.Subset(t, mustLoad(t, "").CreateHostPathsUnder, []string{"/run", "/var/run", "/var/log", "/opt/cni", "/lib/modules"})
	assert.Equal(t, []string{"/srv"}, mustLoad(t, "create-host-paths-under: [/srv/]").CreateHostPathsUnder)
	assert.Empty(t, mustLoad(t, "create-host-paths-under: []").CreateHostPathsUnder)
	assert.Empty(t, mustLoad(t, "create-host-paths-under: [/srv]", "--create-host-paths-under=").CreateHostPathsUnder)
}

func TestFilesAsPeopleSaveThem(t *testing.T) {
	var wide []byte
	for _, unit := range utf16.Encode([]rune("\ufeff" + sample)) {
		wide = append(wide, byte(unit), byte(unit>>8))
	}
	for name, file := range map[string]string{
		"byte-order mark": "\ufeff" + sample,
		"UTF-16":          string(wide),
		"CRLF":            strings.ReplaceAll(sample, "\n", "\r\n"),
		"trailing spaces": strings.ReplaceAll(sample, "\n", " \t\n"),
		"quoted values":   regexp.MustCompile(`(?m): (\S+)$`).ReplaceAllString(sample, `: "$1 "`),
		"no last newline": strings.TrimSpace(sample),
		"document marks":  "# mine\n---\n" + sample + "---\n",
		"other spellings": strings.NewReplacer("true", "Yes", "0.05", "5 %", "2097152", "2Mi", "90s", "1m30s").Replace(sample),
	} {
		t.Run(name, func(t *testing.T) { assert.Equal(t, mustLoad(t, sample), mustLoad(t, file)) })
	}
	for _, empty := range []string{"", "\ufeff", "# nothing\n", "---\n"} {
		assert.Equal(t, Default(), mustLoad(t, empty), "%q", empty)
	}
}

func TestFileErrorsNameTheLineAndTheFix(t *testing.T) {
	for file, want := range map[string]string{
		"pause: auto\ncni-bin-dirs: [/a]":              `config.yaml:2: unknown key "cni-bin-dirs" (nearest: cni-bin-dir)`,
		"logLevel: debug":                              `config.yaml:1: unknown key "logLevel" (nearest: log-level)`,
		"snapshotter: zfs":                             `(nearest: containerd-snapshotter)`,
		"\r\n\r\nbackend: contianerd\r\n":              `config.yaml:3: backend: "contianerd" is not one of docker, containerd (nearest: containerd)`,
		"cni-timeout: 60":                              `config.yaml:1: cni-timeout: "60" is not a time above zero with its unit`,
		"cni-timeout:":                                 `config.yaml:1: cni-timeout: "" is not a time`,
		"cni-bin-dir:\n- /a\n- bin":                    `config.yaml:3: cni-bin-dir: "bin" is not an absolute path`,
		"cni-bin-dir: {a: b}":                          `config.yaml:1: cni-bin-dir: expected a list`,
		"cni-bin-dir: []":                              `cni-bin-dir: name at least one directory`,
		"root-directory: [/a]":                         `config.yaml:1: root-directory: expected a single value`,
		"pause: auto\npause: always":                   `config.yaml:2: "pause" is already set on line 1`,
		"pause: auto\n---\nbackend: docker":            `config.yaml:3: a second YAML document`,
		"backend=docker":                               `config.yaml:1: expected "name: value" lines`,
		"pause: auto\n  backend: docker":               `config.yaml: not valid YAML: line 2`,
		"runtime-handlers:\n\tcrun: crun":              `line 2: found character that cannot start any token (indent with spaces, not tabs`,
		"pause:\u00a0auto\nbackend: docker":            `that a plain space follows the colon`,
		"root-directory: state":                        `config.yaml:1: root-directory: "state" is not an absolute path`,
		"cdi-spec-dirs: /a, b":                         `config.yaml:1: cdi-spec-dirs: "b" is not an absolute path`,
		"pause: a: b\nbackend: docker":                 `config.yaml: not valid YAML: line 1`,
		"pause: auto\nbackend: \x01\n# end\n":          `config.yaml: not valid YAML: line 2`,
		"# \n\npause: \xff\nbackend: docker":           `config.yaml: not valid YAML: line 3`,
		"pause: auto\nbackend: *it\n\n# end":           `config.yaml: not valid YAML: line 2`,
		"runtime-handlers:\n  crun:\n    bin: /a":      `config.yaml:3: runtime-handlers: crun: unknown key "bin" (nearest: binary)`,
		"runtime-handlers:\n  a: b\n  Not_Valid: b":    `config.yaml:3: runtime-handlers: "Not_Valid" cannot be`,
		"docker-log-spool-size: 64":                    `give at least 1Mi`,
		"docker-log-spool-size: 64MB":                  `is not a size, such as 64Mi`,
		"disk-usage-budget: 2":                         `such as 2%`,
		"disk-usage-budget: NaN%":                      `such as 2%`,
		"allow-other-cri-pods: ture":                   `(nearest: true)`,
		"docker-endpoint: tcp://127.0.0.1:2375":        `is not a local socket`,
		"metrics-bind-addr: 9344":                      `is not a host and port`,
		"pod-infra-container-image: Pause:3.10":        `is not an image name`,
		"nri-socket: /run/nri.sock":                    `NRI plugins need the containerd backend`,
		"\nnri-socket: /run/nri.sock":                  `config.yaml:2: nri-socket: NRI plugins need`,
		"default-ulimits:\n- core=0\n- files=1":        `config.yaml:3: default-ulimits: "files=1" is not a limit such as`,
		"default-ulimits: nofile=9:8":                  `config.yaml:1: default-ulimits: "nofile=9:8" is not a limit`,
		"default-ulimits: [core=-2]":                   `config.yaml:1: default-ulimits: "core=-2" has a negative limit`,
		"default-ulimits:\n- core=0\n- CORE=1":         `config.yaml:3: default-ulimits: core is given twice`,
		"selinux: enforcing":                           `config.yaml:1: selinux: "enforcing" is not one of auto, on, off`,
		"max-log-line-size: 16":                        `config.yaml:1: max-log-line-size: "16" is out of range: give at least 1Ki`,
		"pinned-images:\n- a*b":                        `config.yaml:2: pinned-images: "a*b" is not an image name, or the start`,
		"pinned-images:\n- Pause":                      `config.yaml:2: pinned-images: "Pause" is not an image name`,
		"global-credentials-file: a.json":              `config.yaml:1: global-credentials-file: "a.json" is not an absolute path`,
		"cni-conf-template: a.tmpl":                    `config.yaml:1: cni-conf-template: "a.tmpl" is not an absolute path`,
		"default-runtime-handler: a b":                 `config.yaml:1: default-runtime-handler: "a b" is not a name`,
		"tracing-endpoint: http://a:4317":              `config.yaml:1: tracing-endpoint: "http://a:4317" is not a host and port`,
		"\npprof: true":                                `config.yaml:2: pprof: it is served on the metrics listener`,
		"container-runtime-endpoint: tcp://[::1]:3735": `use unix:///absolute/path`,
	} {
		_, err := load(t, file)
		assert.ErrorContains(t, err, want, "%q", file)
	}
}

func TestEveryBooleanRefusesABadValueAtItsLine(t *testing.T) {
	checked := 0
	Default().flags().VisitAll(func(flag *pflag.Flag) {
		if flag.Value.Type() == "bool" {
			_, err := load(t, "\n"+flag.Name+": maybe")
			assert.ErrorContains(t, err, "config.yaml:2: "+flag.Name+`: "maybe" is not true or false`)
			checked++
		}
	})
	assert.NotZero(t, checked)
}

func TestPeersSpellingsAreTaken(t *testing.T) {
	config := mustLoad(t, "default-ulimits: [nofile=4096:8192, RLIMIT_MEMLOCK = unlimited, core=0:-1]\nselinux: false\nmax-log-line-size: -1")
	assert.Equal(t, []specs.POSIXRlimit{
		{Type: "RLIMIT_NOFILE", Soft: 4096, Hard: 8192},
		{Type: "RLIMIT_MEMLOCK", Soft: math.MaxUint64, Hard: math.MaxUint64},
		{Type: "RLIMIT_CORE", Hard: math.MaxUint64},
	}, config.Rlimits())
	assert.Equal(t, SELinuxOff, config.SELinux)
	assert.Zero(t, config.MaxLogLineSize)
	assert.Equal(t, []string{"/a", "/b", "/c"}, mustLoad(t, "containerd-hosts-dir: /a:/b, /c").ContainerdHostsDirs)
	assert.Equal(t, printed(t, config), printed(t, mustLoad(t, printed(t, config))))
}

func TestASettingThatDockerIgnoresNamesItsOwn(t *testing.T) {
	assert.Equal(t, []string{`containerd-snapshotter has no effect on the docker backend: set "storage-driver" in daemon.json`},
		mustLoad(t, "containerd-snapshotter: zfs").Warnings)
}

func TestOverriddenValueMustStillBeValid(t *testing.T) {
	_, err := load(t, "pause: never", "--pause=always")
	assert.ErrorContains(t, err, "config.yaml:1: pause:")
}

func TestNamedFileMustExist(t *testing.T) {
	_, err := load(t, "", "--config", filepath.Join(t.TempDir(), "absent.yaml"))
	assert.ErrorContains(t, err, "absent.yaml: no such file")
}

func TestUnknownFlagNamesTheNearest(t *testing.T) {
	_, err := load(t, "", "--cni-config-dir=/a")
	assert.EqualError(t, err, "unknown flag: --cni-config-dir (nearest: --cni-conf-dir)")
}

func TestDockerHostReplacesOnlyTheDefault(t *testing.T) {
	t.Setenv("DOCKER_HOST", "unix:///from/env.sock")
	assert.Equal(t, "unix:///from/env.sock", mustLoad(t, "").DockerEndpoint)
	assert.Equal(t, "unix:///file.sock", mustLoad(t, "docker-endpoint: /file.sock").DockerEndpoint)
	assert.Equal(t, "unix:///flag.sock", mustLoad(t, "", "--docker-endpoint=unix:///flag.sock").DockerEndpoint)

	t.Setenv("DOCKER_HOST", "ssh://elsewhere")
	_, err := load(t, "")
	require.ErrorContains(t, err, `DOCKER_HOST: "ssh://elsewhere" is not a local socket`)
	assert.Empty(t, mustLoad(t, "backend: containerd").Warnings)
}

func TestPrintedConfigurationReadsBack(t *testing.T) {
	config := mustLoad(t, sample, "--pod-cidr=10.1.0.0/24,fd00::/64", "--streaming-bind-addr=::1", "--disk-usage-budget=7%")
	// The printed file names the pause image, and nothing stands in for a named one.
	config.FormerPauseImage = ""
	assert.Equal(t, config, mustLoad(t, printed(t, config)))

	text, err := config.JSON()
	require.NoError(t, err)
	assert.Equal(t, config, mustLoad(t, string(text)))
	var values map[string]json.RawMessage
	require.NoError(t, json.Unmarshal(text, &values))
	assert.Len(t, values, len(visibleNames(Default().flags())))
	assert.JSONEq(t, `true`, string(values["create-missing-host-paths"]))
	assert.JSONEq(t, `"7%"`, string(values["disk-usage-budget"]))
}

func TestCRIDockerdCommandLine(t *testing.T) {
	config := mustLoad(t, "",
		"--container-runtime-endpoint", "fd://", "--network-plugin=cni", "--cni-bin-dir=/opt/a,/opt/b", "--cni-conf-dir=/conf",
		"--cni-cache-dir=/cache", "--docker-endpoint=unix:///d.sock", "--image-pull-progress-deadline=5m", "--log-level=fatal",
		"--pod-cidr=10.244.0.0/16", "--pod-infra-container-image=example.com/pause:3.9", "--streaming-bind-addr=10.0.0.7",
		"--cri-dockerd-root-directory=/data/cri-dockerd", "--hairpin-mode", "hairpin-veth", "--ipv6-dual-stack",
		"--network-plugin-mtu=1400", "--runtime-cgroups=/system.slice", "--runtime-request-timeout=4m")

	want := Default()
	want.Endpoint, want.DockerEndpoint, want.StreamingAddress = Inherited, "unix:///d.sock", "10.0.0.7:0"
	want.CNIBinDirs, want.CNIConfDir, want.CNICacheDir = []string{"/opt/a", "/opt/b"}, "/conf", "/cache"
	want.PullProgressDeadline, want.LogLevel, want.CRIDockerdRoot = 5*time.Minute, "fatal", "/data/cri-dockerd"
	want.PodCIDRs, want.PauseImage = []string{"10.244.0.0/16"}, "example.com/pause:3.9"
	assert.Equal(t, printed(t, want), printed(t, config))

	var ignored []string
	for _, warning := range config.Warnings {
		flag, _, _ := strings.Cut(warning, " has no effect: ")
		ignored = append(ignored, flag)
	}
	assert.Equal(t, []string{
		"--hairpin-mode", "--ipv6-dual-stack", "--network-plugin-mtu", "--runtime-cgroups", "--runtime-request-timeout",
	}, ignored)

	for _, plugin := range []string{"kubenet", ""} {
		_, err := load(t, "", "--network-plugin="+plugin)
		assert.ErrorContains(t, err, "bridge, host-local and portmap plugins in --cni-conf-dir")
	}
}

func TestOnlyDockerAdoptsPods(t *testing.T) {
	assert.True(t, mustLoad(t, "adopt-pods: true").AdoptPods)
	_, err := load(t, "adopt-pods: true", "--backend=containerd")
	assert.ErrorContains(t, err, "only the docker backend can adopt them")
}

func TestExampleFileShowsEveryDefault(t *testing.T) {
	example := repositoryFile(t, "packaging/config/config.yaml")
	commented := regexp.MustCompile(`(?m)^#([a-z-]+):`)
	var keys []string
	for _, match := range commented.FindAllStringSubmatch(example, -1) {
		keys = append(keys, match[1])
	}
	assert.Equal(t, visibleNames(Default().flags()), keys)
	assert.Equal(t, printed(t, Default()), printed(t, mustLoad(t, commented.ReplaceAllString(example, "$1:"))))
}

func TestReferenceMatchesTheFlags(t *testing.T) {
	documented := map[string]string{}
	for _, row := range regexp.MustCompile("(?m)^\\| `([a-z-]+)` \\| `?([^|`]*?)`? ?\\|").FindAllStringSubmatch(repositoryFile(t, "docs/configuration.md"), -1) {
		documented[row[1]] = row[2]
	}
	actual := map[string]string{}
	Default().flags().VisitAll(func(flag *pflag.Flag) { actual[flag.Name] = flag.DefValue })
	assert.Equal(t, actual, documented, "the settings and defaults in docs/configuration.md")

	guide := repositoryFile(t, "docs/migration-settings.md")
	for _, ignored := range ignoredFlags {
		assert.Contains(t, guide, "`--"+ignored.name+"`")
	}
}
