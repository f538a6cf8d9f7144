package contract

import (
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"google.golang.org/grpc/codes"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

func withVariable(name, value string) testbed.ContainerOption {
	return withConfig(&runtimeapi.ContainerConfig{Envs: []*runtimeapi.KeyValue{{Key: name, Value: []byte(value)}}})
}

// environments starts a container, and returns the variables of its process and those of an exec.
func environments(pod *testbed.Pod, options ...testbed.ContainerOption) [2][]string {
	c := pod.Start(append(options, testbed.Shell("echo up; sleep 86400; true"))...)
	c.WaitOutput("up") // Until then the process may be the runtime's own.
	return [2][]string{
		strings.Split(c.Exec("cat", "/proc/1/environ").Stdout, "\x00"),
		strings.Split(c.Exec("cat", "/proc/self/environ").Stdout, "\x00"),
	}
}

// assertWarning checks that the server has logged a warning that holds all of the words.
func assertWarning(t *testing.T, n *testbed.Node, words ...string) {
	t.Helper()
	if testbed.IsBuiltin() {
		return
	}
	testbed.Eventually(t, "a warning with "+strings.Join(words, ", "), func() error {
		for line := range strings.Lines(n.Server.Log()) {
			lacks := func(word string) bool { return !strings.Contains(line, word) }
			if !lacks("warn") && !slices.ContainsFunc(words, lacks) {
				return nil
			}
		}
		return errors.New("the log has none")
	})
}

func TestInputVariableFromABinarySecret(t *testing.T) {
	n := useInParallel(t)
	pod := n.RunPod()
	for _, env := range environments(pod, withVariable("BINARY", "a\xff\xfez"), withVariable("CUT_SHORT", "hunter2 ü\xe2\x82")) {
		assert.Subset(t, env, []string{"BINARY=a\uFFFD\uFFFDz", "CUT_SHORT=hunter2 ü\uFFFD\uFFFD"})
	}
	assertWarning(t, n, "CUT_SHORT", pod.Config.GetMetadata().GetName())
	assert.NotContains(t, n.Server.Log(), "hunter2")
}

func TestInputImageVariablesBeatTheDefaults(t *testing.T) {
	n := useInParallel(t)
	pod := n.RunPod()
	image := func(tag string, env ...string) testbed.ContainerOption {
		return testbed.Image(n.Registry.Push("variables:"+tag, testbed.ImageSpec{Config: testbed.ImageConfig{Env: env}}).Ref)
	}
	own := []string{"HOSTNAME=0.0.0.0", "PATH=/bin", "HOME=/srv", "TERM=dumb"}
	setting := image("set", own...)
	for _, env := range environments(pod, setting, withConfig(&runtimeapi.ContainerConfig{Tty: true})) {
		assert.Subset(t, env, own)
	}
	for _, env := range environments(pod, setting, withVariable("HOSTNAME", "asked")) {
		assert.Contains(t, env, "HOSTNAME=asked")
		assert.NotContains(t, env, "HOSTNAME=0.0.0.0")
	}
	for _, env := range environments(pod, image("unset", "PATH=/bin", "HOSTNAME", "BARE", "")) {
		assert.ElementsMatch(t, []string{"PATH=/bin", "HOME=/root", ""}, env)
	}

	nameless := image("nameless", "PATH=/bin", "=value")
	if testbed.IsDocker() {
		assertRefusal(t, createError(pod, nameless), codes.Unimplemented, "ENV", "no name")
	} else if !testbed.IsBuiltin() {
		assert.Zero(t, pod.RunToExit(nameless, testbed.Command("true")))
	}
}
