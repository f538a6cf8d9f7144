package convert

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/internal/config"
)

const (
	fromCRIDockerd = "{create-missing-host-paths: true, pod-infra-container-image: 'registry.k8s.io/pause:3.10'}"
	everyFlag      = `--container-runtime-endpoint unix:///run/old.sock --docker-endpoint=unix:///run/d.sock --network-plugin=cni
		--cni-bin-dir=/a,/b --cni-conf-dir /c --cni-cache-dir=d --pod-cidr=10.1.0.0/24,fd00::/64 --pod-infra-container-image=example.com/pause:1
		--image-pull-progress-deadline=90s --streaming-bind-addr=127.0.0.2 --log-level=DEBUG --cri-dockerd-root-directory=/data/old
		--hairpin-mode hairpin-veth --network-plugin-mtu=1400 --ipv6-dual-stack --runtime-cgroups=/runtime --runtime-request-timeout=5m`
	fromEveryFlag = `
		docker-endpoint: unix:///run/d.sock
		cni-bin-dir: [/a, /b]
		cni-conf-dir: /c
		cni-cache-dir: /d
		pod-cidr: [10.1.0.0/24, 'fd00::/64']
		pod-infra-container-image: example.com/pause:1
		image-pull-progress-deadline: 1m30s
		streaming-bind-addr: 127.0.0.2:0
		log-level: debug`
	withNoEquivalent = "--hairpin-mode --network-plugin-mtu --ipv6-dual-stack --runtime-cgroups --runtime-request-timeout"
)

func TestFromCRIDockerd(t *testing.T) {
	t.Setenv("DOCKER_HOST", "")
	for name, test := range map[string]struct{ backend, args, want, dropped string }{
		"the packaged unit":               {config.Docker, "--container-runtime-endpoint fd://", "{}", ""},
		"the packaged unit to containerd": {config.Containerd, "--container-runtime-endpoint fd://", "{}", ""},
		"flags at their defaults": {config.Containerd, `--hairpin-mode=none --ipv6-dual-stack=false --runtime-request-timeout=0 --pod-cidr=
			--cni-bin-dir=/opt/cni/bin --container-runtime-endpoint=unix:///var/run/cri-dockerd.sock`, "{}", ""},
		"every flag": {config.Docker, everyFlag,
			fromEveryFlag + "\ncri-dockerd-endpoint: unix:///run/old.sock\ncri-dockerd-root-directory: /data/old", withNoEquivalent},
		"every flag to containerd": {config.Containerd, everyFlag, fromEveryFlag,
			withNoEquivalent + " --container-runtime-endpoint --cri-dockerd-root-directory"},
		"the last of a repeated flag": {config.Docker, "--network-plugin= --cni-bin-dir=/a --cni-bin-dir=/b --network-plugin cni", "cni-bin-dir: [/b]", ""},
		"our own pause image":         {config.Docker, "--pod-infra-container-image=" + config.Default().PauseImage, "pod-infra-container-image: null", ""},
		"values that criserver refuses": {config.Docker, "--image-pull-progress-deadline=0 --container-runtime-endpoint=tcp://127.0.0.1:3735", "{}",
			"--image-pull-progress-deadline --container-runtime-endpoint"},
		"a remote Docker that is left behind": {config.Containerd, "--docker-endpoint=tcp://127.0.0.1:2375", "{}", "--docker-endpoint"},
	} {
		t.Run(name, func(t *testing.T) {
			target := newTarget(t, test.backend)
			result, err := FromCRIDockerd(strings.Fields(test.args), target)
			require.NoError(t, err)
			install(t, result, target)
			backend := map[string]string{config.Docker: "{backend: docker, adopt-pods: true}", config.Containerd: "backend: containerd"}
			assertSettings(t, result, fromCRIDockerd, backend[test.backend], test.want)
			assert.ElementsMatch(t, strings.Fields(test.dropped), droppedNames(result))
		})
	}
}

func TestUnknownFlagsAreDroppedWithTheirValues(t *testing.T) {
	target := newTarget(t, config.Docker)
	result, err := FromCRIDockerd([]string{"--a-switch", "--b", "word", "", "--log-level=warn", "--token", secret, "-v=2", "--z"}, target)
	require.NoError(t, err)
	assert.Equal(t, "warn", install(t, result, target).LogLevel)
	const reason = "criserver does not know this flag"
	assert.Equal(t, []Dropped{
		{"--a-switch", "true", reason}, {"--b", "word", reason}, {"--token", "", reason}, {"--v", "2", reason}, {"--z", "true", reason},
	}, result.Dropped)
}

func TestCRIDockerdThatCannotBeMoved(t *testing.T) {
	for args, want := range map[string]string{
		"--network-plugin=kubenet":               "restart cri-dockerd with --network-plugin=cni",
		"--network-plugin=":                      `--network-plugin="", and criserver networks pods only by CNI`,
		"--network-plugin no-op":                 `--network-plugin="no-op"`,
		"--docker-endpoint=tcp://127.0.0.1:2375": "Have dockerd listen on a socket too",
		"--cni-conf-dir":                         "--cni-conf-dir has no value",
		"--ipv6-dual-stack true":                 `argument "true" is not a flag`,
	} {
		_, err := FromCRIDockerd(strings.Fields(args), newTarget(t, config.Docker))
		assert.ErrorContains(t, err, want, args)
	}
}

func TestDockerHostOfTheShellIsNotCarried(t *testing.T) {
	t.Setenv("DOCKER_HOST", "ssh://laptop")
	result, err := FromCRIDockerd(nil, newTarget(t, config.Docker))
	require.NoError(t, err)
	assert.NotContains(t, string(result.Files[0].Content), "docker-endpoint")
}

func TestDifferencesFromCRIDockerdDependOnTheBackend(t *testing.T) {
	onDocker, err := FromCRIDockerd(nil, newTarget(t, config.Docker))
	require.NoError(t, err)
	onContainerd, err := FromCRIDockerd(nil, newTarget(t, config.Containerd))
	require.NoError(t, err)
	for _, both := range []string{"docker-pullable://", "CRI format"} {
		assert.Contains(t, differences(onDocker), both)
		assert.Contains(t, differences(onContainerd), both)
	}
	assert.Contains(t, differences(onDocker), "adopted container")
	assert.NotContains(t, differences(onContainerd), "adopted container")
	for _, moved := range []string{"pulled again", "containerd://", "default-runtime"} {
		assert.Contains(t, differences(onContainerd), moved)
		assert.NotContains(t, differences(onDocker), moved)
	}
}

func TestDockersCgroupDriverIsKeptOnContainerd(t *testing.T) {
	for backend, want := range map[string]string{config.Containerd: "cgroupfs", config.Docker: ""} {
		target := newTarget(t, backend)
		target.CgroupDriver = "cgroupfs"
		result, err := FromCRIDockerd(nil, target)
		require.NoError(t, err)
		assert.Equal(t, want, install(t, result, target).CgroupDriver)
		assert.NotContains(t, differences(result), "cgroup driver")
	}
}

func TestPodsThatDockerLeftUnconfinedStaySo(t *testing.T) {
	for _, test := range []struct {
		backend string
		docker  *Docker
		want    string
		differs bool
	}{
		{config.Containerd, &Docker{}, config.SELinuxOff, false},
		{config.Containerd, &Docker{SELinux: true}, config.SELinuxAuto, false},
		{config.Containerd, nil, config.SELinuxAuto, true},
		{config.Docker, nil, config.SELinuxAuto, false},
	} {
		target := newTarget(t, test.backend)
		target.Docker = test.docker
		result, err := FromCRIDockerd(nil, target)
		require.NoError(t, err)
		assert.Equal(t, test.want, install(t, result, target).SELinux, test)
		assert.Equal(t, test.differs, strings.Contains(differences(result), "SELinux"), test)
	}
}

func TestAskDocker(t *testing.T) {
	for info, want := range map[string]Docker{
		`{"SecurityOptions": ["name=seccomp,profile=builtin", "name=selinux"]}`:        {SELinux: true},
		`{"SecurityOptions": ["name=apparmor"], "HttpsProxy": "http://proxy.example"}`: {Proxy: true},
	} {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, info) }))
		endpoint := "tcp://" + server.Listener.Addr().String()
		got, err := AskDocker(t.Context(), endpoint)
		server.Close()
		require.NoError(t, err)
		assert.Equal(t, want, *got)
	}
	_, err := AskDocker(t.Context(), "unix://"+t.TempDir()+"/absent")
	assert.Error(t, err)
}

func TestCRIDockerdDefaults(t *testing.T) {
	for want, plugin := range map[string]string{"cni": ` (default "cni")`, "": ""} {
		args, err := CRIDockerdDefaults(t.Context(), script(t, `cat <<END
      --log-level string                   How much to log (default "info")
      --network-plugin string              Which plugin.`+plugin+`
      --network-plugin-mtu int32           Its MTU (default 7)
      --pod-infra-container-image string   Which image (default "registry.k8s.io/pause:3.6")
END`))
		require.NoError(t, err)
		assert.Equal(t, []string{"--network-plugin=" + want, "--pod-infra-container-image=registry.k8s.io/pause:3.6"}, args)
	}
	_, err := CRIDockerdDefaults(t.Context(), script(t, "exit 1"))
	assert.ErrorContains(t, err, "--help")
}
