package migrate

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/cmd/criserver/internal/convert"
	"github.com/criserver/criserver/cmd/criserver/internal/migrate/node"
)

func TestTheEditsOfContainerdsFileAreShownAlone(t *testing.T) {
	const (
		name  = `"io.containerd.grpc.v1.cri"`
		login = "[plugins.a]\npassword = 'hunter2'\n"
	)
	for former, want := range map[string][]string{
		"": {"insert as line 1: version = 2", "insert as line 2: " + pluginOff},
		"disabled_plugins = []\nversion = 2\n" + login:             {"change line 1 to: " + pluginOff},
		"\ufeffroot = '/a'\r\n" + login:                            {`insert as line 1: disabled_plugins = ["cri"]`},
		"version = 2":                                              {"insert as line 2: " + pluginOff},
		"version = 2\nrequired_plugins = [" + name + "]\n" + login: {"change line 2 to: " + pluginOff, "insert as line 3: required_plugins = []"},
		"version = 2\nrequired_plugins = [\n  " + name + ",\n]\nroot = 'hunter2'\ndisabled_plugins = [\n  'a',\n]\n" + login: {
			"make line 3 blank", "insert as line 7: " + name + ",",
		},
	} {
		c := change{Path: filepath.Join(t.TempDir(), "config.toml")}
		if former != "" {
			c.Former = &node.Content{Data: []byte(former), Mode: 0o600}
			require.NoError(t, node.Disk{}.Write(c.Path, c.Former))
		}
		files, err := convert.DisablePlugin(t.Context(), convert.Containerd{ConfigFile: c.Path})
		require.NoError(t, err)
		c.New = &node.Content{Data: files[0].Content}
		assert.Equal(t, want, lineEdits(c), former)
	}
}

// fakeCrictl has a file for each of $PODS, with its network in it, and one for that pod's running container.
const fakeCrictl = `#!/bin/sh
while [ "${1#--}" != "$1" ]; do shift 2; done
case "$*" in
"pods --quiet") ls pods ;;
"inspectp --quiet "*) printf '{\n  "network": "%s",\n  "pid": "NODE"\n}\n' "$(cat pods/$3)" ;;
"ps --quiet") ls running ;;
"ps --quiet --pod "?*) ls running | grep -x "$4" ;;
"stop --timeout 30 "?*) rm running/$4 && echo stop $(cat pods/$4) >>log ;;
"rmp --all --force") "$0" rmp --force $(ls pods) ;;
"rmp --force "?*) shift 2; for pod; do echo remove $(cat pods/$pod) >>log; rm pods/$pod; done ;;
*) echo "unknown: $*" >>log ;;
esac
`

func TestTheCommandsRemovePodsOnTheNodesNetworkLast(t *testing.T) {
	page, err := os.ReadFile("../../../../docs/migration.md")
	require.NoError(t, err)
	for source, commands := range map[string][]string{
		"the plan": (&plan{journal: &journal{OldEndpoint: "unix:///absent"}}).removalCommands(),
		"the page": regexp.MustCompile(`(?m)^(first=|echo |crictl ).*`).FindAllString(string(page), -1),
	} {
		for networks, want := range map[string]string{
			"NODE POD POD": "stop POD,stop POD,remove POD,remove POD,stop NODE,remove NODE,",
			"NODE":         "stop NODE,remove NODE,",
		} {
			dir := t.TempDir()
			write := func(path, text string) {
				require.NoError(t, node.Disk{}.Write(filepath.Join(dir, path), &node.Content{Data: []byte(text), Mode: 0o755}))
			}
			write("crictl", fakeCrictl)
			for i, network := range strings.Fields(networks) {
				write("pods/"+"abc"[i:i+1], network)
				write("running/"+"abc"[i:i+1], "")
			}
			shell := exec.CommandContext(t.Context(), "sh", "-ec", strings.Join(commands, "\n")+"\ncat log")
			shell.Dir, shell.Env = dir, []string{"PATH=" + dir + ":" + os.Getenv("PATH")}
			log, err := shell.CombinedOutput()
			require.NoError(t, err, "%s: %s", source, log)
			assert.Equal(t, want, strings.ReplaceAll(string(log), "\n", ","), source)
		}
	}
}

func TestPodsThatCannotBeAdoptedAreRemovedByHandInWaves(t *testing.T) {
	on(t, []route{adopting}, func(t *testing.T, n *fakeNode) {
		n.noSystemd = true
		n.want(&wantedPod{name: "agent", grace: 7, nodeNetwork: true, unadoptable: true})
		n.want(&wantedPod{name: "odd", grace: 9, unadoptable: true})
		assertInOrder(t, n.show(), "stop --timeout 9\n", "rmp --force", "stop --timeout 7\n", "rmp --force")
	})
}

func TestTheImageServiceIsRedirectedByHandToo(t *testing.T) {
	on(t, []route{inPlace}, func(t *testing.T, n *fakeNode) {
		n.noSystemd = true
		assert.NotContains(t, n.show(), "image service")
		n.files.Set(kubeletConfig, "imageServiceEndpoint: unix://"+pluginSocket)
		assert.Contains(t, n.show(), "Give kubelet's image service the same endpoint, in "+kubeletConfig)
	})
}
