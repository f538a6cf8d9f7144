package upgrade

import (
	"fmt"
	"io"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v3"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

// lacks names those of wanted that are not in the list.
func lacks(list []string, wanted ...string) error {
	missing := slices.DeleteFunc(slices.Clone(wanted), func(name string) bool { return slices.Contains(list, name) })
	if len(missing) > 0 {
		return fmt.Errorf("these are missing:\n%s", strings.Join(missing, "\n"))
	}
	return nil
}

// commandLine lists the subcommands and flags in the help of a command, and of those below it.
func commandLine(n *testbed.Node, program string, command ...string) []string {
	help := n.MustRun(program, append(slices.Clone(command), "--help")...)
	var names []string
	for _, flag := range slices.Concat(matches(`(?m)^  (?:-\w, |    )(--[\w-]+)`, help), matches(`(?m)^  (-\w), `, help)) {
		names = append(names, strings.Join(append(slices.Clone(command), flag), " "))
	}
	_, listed, _ := strings.Cut(help, "Available Commands:\n")
	listed, _, _ = strings.Cut(listed, "\n\n")
	for _, name := range matches(`(?m)^  (\S+)`, listed) {
		subcommand := append(slices.Clone(command), name)
		names = append(append(names, strings.Join(subcommand, " ")), commandLine(n, program, subcommand...)...)
	}
	return names
}

func TestSubcommandsAndFlagsAreKept(t *testing.T) {
	n := testbed.Use(t)
	released := commandLine(n, release)
	require.Subset(t, released, []string{"--backend", "-v", "check --output", "check -o", "completion bash"}, "the help was misread")
	assert.NoError(t, lacks(commandLine(n, current), released...))
}

func TestHiddenFlagsAreKept(t *testing.T) {
	n := testbed.Use(t)
	// With --help, the program only parses its flags.
	accepts := func(program, flag string) bool { return n.Run(program, flag+"=1", "--help").ExitCode == 0 }
	require.False(t, accepts(current, "--no-such-flag"))

	listed := commandLine(n, release)
	var hidden []string
	for _, word := range matches(`"([a-z0-9]+(?:-[a-z0-9]+)+)"`, releaseSources(t, n, "internal/config")) {
		if flag := "--" + word; !slices.Contains(listed, flag) && accepts(release, flag) {
			hidden = append(hidden, flag)
			assert.True(t, accepts(current, flag), flag)
		}
	}
	assert.Subset(t, hidden, []string{"--network-plugin", "--ipv6-dual-stack"}, "the sources were misread")
}

func TestConfigKeysAreKept(t *testing.T) {
	n := testbed.Use(t)
	settings := func(text string) (parsed map[string]any) {
		require.NoError(t, yaml.Unmarshal([]byte(text), &parsed))
		return parsed
	}
	text := n.MustRun(release, "config")
	released := settings(text)
	require.Contains(t, released, "backend")
	file := filepath.Join(t.TempDir(), "config.yaml")
	require.NoError(t, os.WriteFile(file, []byte(text), 0o600))

	fromFile := settings(n.MustRun(current, "config", "--config", file))
	for key, value := range released {
		assert.Equal(t, value, fromFile[key], "%s, read from the release's file", key)
	}
}

func get(t *testing.T, route string) (code int, body string) {
	t.Helper()
	request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, "http://"+metricsAddress+route, http.NoBody)
	require.NoError(t, err)
	request.Close = true
	response, err := http.DefaultClient.Do(request)
	require.NoError(t, err)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	require.NoError(t, err)
	return response.StatusCode, string(text)
}

func TestHTTPRoutesAreKept(t *testing.T) {
	n := testbed.Use(t)
	candidates := append(matches(`"GET (/[\w/]*)"`, releaseSources(t, n, "metrics")), "/no-such-route")
	served := func(program string) []string {
		n.Server.Replace(program)
		return slices.DeleteFunc(slices.Clone(candidates), func(route string) bool {
			code, _ := get(t, route)
			return code != http.StatusOK
		})
	}
	released := served(release)
	require.Subset(t, released, []string{"/metrics/cadvisor", "/healthz"}, "the sources were misread")
	assert.Equal(t, released, served(current))
}

// metricNames lists each metric that the server has now, with its type and with each of its labels.
func metricNames(t *testing.T, n *testbed.Node) []string {
	names := map[string]bool{}
	for _, route := range []string{"/metrics", "/metrics/cadvisor"} {
		code, body := get(t, route)
		require.Equal(t, http.StatusOK, code, body)
		parser := expfmt.NewTextParser(model.LegacyValidation)
		families, err := parser.TextToMetricFamilies(strings.NewReader(body))
		require.NoError(t, err)
		for name, family := range families {
			names[route+": "+name+" is a "+family.GetType().String()] = true
			for _, label := range family.GetMetric()[0].GetLabel() {
				names[route+": "+name+" has "+label.GetName()] = true
			}
		}
	}
	described, err := n.Runtime.ListMetricDescriptors(t.Context(), &runtimeapi.ListMetricDescriptorsRequest{})
	require.NoError(t, err)
	for _, descriptor := range described.GetDescriptors() {
		for _, label := range descriptor.GetLabelKeys() {
			names["CRI: "+descriptor.GetName()+" has "+label] = true
		}
	}
	return slices.Sorted(maps.Keys(names))
}

func TestMetricNamesAreKept(t *testing.T) {
	n := testbed.Use(t)
	// Many metrics appear only with their first sample, so each server pulls an image and runs a pod.
	work := func(image string) {
		ref := n.Registry.Push(image, testbed.ImageSpec{}).Ref
		n.RunPod().Start(testbed.Image(ref), limited(64<<20))
	}
	const lastToAppear = "/metrics/cadvisor: container_fs_usage_bytes is a GAUGE"
	var released []string
	n.Server.Replace(release)
	work("metrics:release")
	testbed.Eventually(t, "the release to measure the container's layer", func() error {
		released = metricNames(t, n)
		return lacks(released, lastToAppear)
	})
	require.Contains(t, released, "/metrics: criserver_image_pull_duration_seconds has result")

	n.Server.Replace(current)
	work("metrics:current")
	testbed.Eventually(t, "each metric of the release", func() error { return lacks(metricNames(t, n), released...) })
}
