package config

import (
	"os"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func baseSpecFile(t *testing.T, content string) string {
	t.Helper()
	name := filepath.Join(t.TempDir(), "base.json")
	require.NoError(t, os.WriteFile(name, []byte(content), 0o600))
	return name
}

func TestEveryKeyOfAHandlerReadsBack(t *testing.T) {
	base := baseSpecFile(t, "\ufeff{\r\n\"process\": {\"rlimits\": [{\"type\": \"RLIMIT_NOFILE\", \"soft\": 1, \"hard\": 18446744073709551615}]}}\r\n\r\n")
	config := mustLoad(t, `backend: containerd
pod-infra-container-image: pause
default-runtime-handler: kata
runtime-handlers:
  runc:
    base-runtime-spec: `+base+`
    cgroup-writable: yes
    options: {BinaryName: /opt/runc, NoPivotRoot: "true", IoUid: 7, Root: ""}
  kata:
    options: {ConfigPath: /etc/kata.toml}
    type: io.containerd.kata.v2
    runtime-path: /opt/kata/shim
    pod-annotations: ["io.katacontainers.*", "a[,]b"]
    container-annotations: a.*, b/*
    privileged-without-host-devices: true
    privileged-without-host-devices-all-devices-allowed: true
  runsc:
    type: io.containerd.runsc.v1
    options: {log_level: debug, retries: 3, runsc_config: {debug: "true"}}
`)
	assert.Empty(t, config.Warnings)
	runc, kata := config.RuntimeHandlers["runc"], config.RuntimeHandlers["kata"]
	assert.Equal(t, "/opt/runc", runc.RuncBinary())
	assert.Equal(t, "BinaryName = '/opt/runc'\nIoUid = 7\nNoPivotRoot = true\nRoot = ''\n", runc.OptionsTOML())
	assert.EqualValues(t, 1, runc.BaseSpec().Process.Rlimits[0].Soft)
	assert.Equal(t, Handler{
		Type: "io.containerd.kata.v2", RuntimePath: "/opt/kata/shim", Options: map[string]any{"ConfigPath": "/etc/kata.toml"},
		PodAnnotations: []string{"io.katacontainers.*", "a[,]b"}, ContainerAnnotations: []string{"a.*", "b/*"}, NoHostDevices: true, AllDevicesAllowed: true,
	}, kata)
	assert.Equal(t, "log_level = 'debug'\nretries = 3\n\n[runsc_config]\ndebug = 'true'\n", config.RuntimeHandlers["runsc"].OptionsTOML())

	assert.Equal(t, config, mustLoad(t, printed(t, config)))
	text, err := config.JSON()
	require.NoError(t, err)
	assert.Equal(t, config, mustLoad(t, string(text)))
	asFlag := "--runtime-handlers=" + config.flags().Lookup(handlersKey).Value.String()
	assert.Equal(t, config.RuntimeHandlers, mustLoad(t, "", asFlag).RuntimeHandlers)
}

func TestHandlersAsFlagsAddUp(t *testing.T) {
	config := mustLoad(t, "", "--runtime-handlers=a=crun", "--runtime-handlers= {b: {pod-annotations: [x.*, y.*]}, c: youki}")
	assert.Equal(t, map[string]Handler{"a": {Binary: "crun"}, "b": {PodAnnotations: []string{"x.*", "y.*"}}, "c": {Binary: "youki"}}, config.RuntimeHandlers)
	for flag, want := range map[string]string{"{a: {typ: b}}": `a: unknown key "typ"`, "{a: [": "not valid YAML"} {
		_, err := load(t, "", "--runtime-handlers="+flag)
		assert.ErrorContains(t, err, want)
	}
}

func TestABadHandlerIsRefusedAtItsLine(t *testing.T) {
	base := func(content string) string { return "\n    base-runtime-spec: " + baseSpecFile(t, content) }
	const kata = "type: io.containerd.kata.v2\n    "
	// Each fault is on the entry's second line.
	for entry, want := range map[string]string{
		"\n    pod_annotations: [a]":                                      `unknown key "pod_annotations" (nearest: pod-annotations)`,
		"pod-annotations:\n    - 'a*['":                                   `"a*[" is not a pattern`,
		"\n    container-annotations: {a: b}":                             "expected a list",
		"\n    runtime-path: shim":                                        "is not an absolute path",
		"\n    cgroup-writable: maybe":                                    "is not true or false",
		"\n    privileged-without-host-devices-all-devices-allowed: true": "set privileged-without-host-devices too",
		"options:\n      NoPivot: true":                                   `unknown option "NoPivot" (nearest: NoPivotRoot)`,
		"options:\n      ConfigPath: /a":                                  `unknown option "ConfigPath"`,
		"options:\n      IoUid: -1":                                       "IoUid",
		"options:\n      Root: state":                                     "is not an absolute path",
		"binary: a\n    options: {BinaryName: b}":                         "differs from binary",
		kata + "options: {config_path: /a}":                               "(nearest: ConfigPath)",
		kata + "options: {ConfigPath: /a, Debug: true}":                   "Debug would not reach the shim",
		kata + "options: {Debug: }":                                       "Debug: expected a text",
		kata + "options: [a]":                                             `options: expected "name: value"`,
		"\n    base-runtime-spec: /absent.json":                           "no such file",
		"\n    base-runtime-spec: /":                                      "not a regular file",
		base(" \n"):                                                       "it is empty",
		base("null"):                                                      "it is empty",
		base("{}}"):                                                       "more after its closing brace",
		base("\xff\xfe{\x00}\x00"):                                        "UTF-16",
		base("{\n\"process\": {\n,}}"):                                    "line 3: invalid character",
		base("{\n\"mounts\": 1}"):                                         "line 2: json: cannot unmarshal",
		base(`{"process": {"rlimit": []}}`):                               `unknown field "rlimit"`,
		base(`{"process": {"rlimits": [{"type": "nofile"}]}}`):            "such as RLIMIT_NOFILE",
		base(`{"process": {"rlimits": [{"type":"RLIMIT_AS","soft":1}]}}`): "above its hard limit",
		base(`{"process": {"env": ["A"]}}`):                               "is not NAME=VALUE",
		base(`{"mounts": [{"destination": "/a"}]}`):                       "needs /proc",
		base(`{"hooks": {"prestart": [{"path": "hook"}]}}`):               `hooks: "hook"`,
		base(`{"linux": {"seccomp": {}}}`):                                "no defaultAction",
	} {
		_, err := load(t, "runtime-handlers:\n  bad:\n    "+entry)
		assert.ErrorContains(t, err, "config.yaml:4: runtime-handlers: bad: ", entry)
		assert.ErrorContains(t, err, want, entry)
	}
}

func TestABinaryForAnotherShimIsRefusedOnlyWhereItWouldRun(t *testing.T) {
	const file = "runtime-handlers:\n  good: crun\n  bad:\n    binary: crun\n    type: io.containerd.kata.v2\n"
	_, err := load(t, file, "--backend=containerd")
	require.ErrorContains(t, err, "config.yaml:4: runtime-handlers: bad: binary: ")
	require.ErrorContains(t, err, "set runtime-path")
	assert.NotEmpty(t, mustLoad(t, file, "--backend=docker").Warnings)
}

func TestTheDefaultHandlerMustExist(t *testing.T) {
	_, err := load(t, "backend: containerd\ndefault-runtime-handler: nvidia\nruntime-handlers: {crun: crun}")
	require.ErrorContains(t, err, `config.yaml:2: default-runtime-handler: "nvidia" is not in runtime-handlers (the handlers are crun, runc)`)
	assert.Empty(t, mustLoad(t, "backend: containerd\ndefault-runtime-handler: runc").Warnings)
	assert.Empty(t, mustLoad(t, "backend: docker\ndefault-runtime-handler: nvidia").Warnings, "only Docker knows its runtimes")
}

func TestAHandlersKeyThatDoesNothingIsWarnedOf(t *testing.T) {
	for file, want := range map[string]string{
		"runtime-handlers: {a: /bin/crun}":                                             `binary has no effect on the docker backend: set "runtimes.a.path" in daemon.json`,
		"runtime-handlers: {a: io.containerd.kata.v2}":                                 `"runtimes.a.runtimeType"`,
		"runtime-handlers: {a: {runtime-path: /shim}}":                                 `"runtimes.a.runtimeType" to the shim's path`,
		"runtime-handlers: {a: {options: {Root: /a}}}":                                 `"runtimes.a.options"`,
		"runtime-handlers: {a: {snapshotter: zfs}}":                                    `"storage-driver"`,
		"runtime-handlers: {a: {base-runtime-spec: " + baseSpecFile(t, "{}") + "}}":    `"default-ulimits"`,
		"backend: containerd\nruntime-handlers: {a: {options: {SystemdCgroup: true}}}": "cgroup-driver decides",
		"default-runtime-handler: runc\nruntime-handlers: {'': {}}":                    "no new pod uses it",
	} {
		if warnings := mustLoad(t, file).Warnings; assert.Len(t, warnings, 1, file) {
			assert.Contains(t, warnings[0], want)
		}
	}
	assert.Empty(t, mustLoad(t, "runtime-handlers: {a: {pod-annotations: [a], privileged-without-host-devices: true}}").Warnings)
}

func TestTheExamplesOfHandlersLoad(t *testing.T) {
	examples := regexp.MustCompile("(?s)```yaml\n(.*?)```").FindAllStringSubmatch(repositoryFile(t, "docs/handlers.md"), -1)
	require.NotEmpty(t, examples)
	for _, example := range examples {
		assert.Empty(t, mustLoad(t, example[1], "--backend=containerd").Warnings)
	}
}
