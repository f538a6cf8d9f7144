package convert

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// An edit is a main file and perhaps an import, before and after. CRI and OPT stand for two plugins' quoted names.
type edit struct{ before, after, importBefore, importAfter string }

var edits = map[string]edit{
	"version 2": {
		before: "# Ours.\nversion = 2 # keep\n\n[debug]\nlevel = 'warn'\n",
		after:  "# Ours.\nversion = 2 # keep\ndisabled_plugins = [CRI]\n\n[debug]\nlevel = 'warn'\n"},
	"version 3":       {before: "version = 3\n", after: "version = 3\ndisabled_plugins = [CRI]\n"},
	"version 1":       {before: "version = 1\n", after: "version = 1\ndisabled_plugins = [\"cri\"]\n"},
	"no version":      {before: "# About debug.\n[debug]\n", after: "disabled_plugins = [\"cri\"]\n# About debug.\n[debug]\n"},
	"an empty file":   {after: "disabled_plugins = [\"cri\"]\n"},
	"no last newline": {before: "version = 2", after: "version = 2\ndisabled_plugins = [CRI]\n"},
	"CRLF":            {before: "\r\nversion = 2\r\n[debug]\r\n", after: "\r\nversion = 2\r\ndisabled_plugins = [CRI]\r\n[debug]\r\n"},
	"a byte-order mark": {
		before: byteOrderMark + "required_plugins = ['cri']\n",
		after:  byteOrderMark + "disabled_plugins = [\"cri\"]\nrequired_plugins = []\n"},
	"an empty list": {before: "disabled_plugins = [] # [none]\nversion = 2\n", after: "disabled_plugins = [CRI] # [none]\nversion = 2\n"},
	"a list":        {before: "version = 2\n\"disabled_plugins\"=[ OPT ]\n", after: "version = 2\n\"disabled_plugins\"=[ CRI, OPT ]\n"},
	"a list of several lines": {
		before: "version = 2\ndisabled_plugins = [ # why\n  # Not needed.\n  OPT, # really\n]\n",
		after:  "version = 2\ndisabled_plugins = [ # why\n  CRI,\n  # Not needed.\n  OPT, # really\n]\n"},
	"the key in a comment and in a table": {
		before: "version = 2\n#disabled_plugins = [CRI]\n[timeouts]\ndisabled_plugins = '1s'\n",
		after:  "version = 2\ndisabled_plugins = [CRI]\n#disabled_plugins = [CRI]\n[timeouts]\ndisabled_plugins = '1s'\n"},
	"required": {
		before: "version = 2\nrequired_plugins = [CRI, OPT]\n",
		after:  "version = 2\ndisabled_plugins = [CRI]\nrequired_plugins = [OPT]\n"},
	"required last": {
		before: "version = 2\ndisabled_plugins = [CRI]\nrequired_plugins = [OPT, CRI]\n",
		after:  "version = 2\ndisabled_plugins = [CRI]\nrequired_plugins = [OPT, ]\n"},
	"required on a line of its own": {
		before: "version = 2\ndisabled_plugins = [CRI]\nrequired_plugins = [\n  CRI, # a, b\n  OPT,\n]\n",
		after:  "version = 2\ndisabled_plugins = [CRI]\nrequired_plugins = [\n  # a, b\n  OPT,\n]\n"},
	"an import with lists of its own": {
		before: "version = 2\nimports = ['other.toml']\n", after: "version = 2\ndisabled_plugins = [CRI]\nimports = ['other.toml']\n",
		importBefore: "version = 2\ndisabled_plugins = [OPT]\nrequired_plugins = [CRI]\nimports = ['config.toml']\n",
		importAfter:  "version = 2\ndisabled_plugins = [OPT]\nrequired_plugins = []\nimports = ['config.toml']\n"},
	"an import with a later version": {
		before: "imports = ['other.toml']\n", after: "disabled_plugins = [CRI]\nimports = ['other.toml']\n",
		importBefore: "version = 2\ndisabled_plugins = []\n", importAfter: "version = 2\ndisabled_plugins = []\n"},
	"off already, as Docker's package leaves it": {before: "disabled_plugins = ['cri']\n", after: "disabled_plugins = ['cri']\n"},
}

var pluginNames = strings.NewReplacer("CRI", `"`+criSection+`"`, "OPT", `"io.containerd.internal.v1.opt"`)

// prepare writes the files as they are before the edit, and returns the main one.
func (e edit) prepare(t *testing.T) string {
	main := configWith(t, pluginNames.Replace(e.before))
	write(t, File{Path: filepath.Join(filepath.Dir(main), "other.toml"), Content: []byte(pluginNames.Replace(e.importBefore)), Mode: 0o644})
	return main
}

// disable writes what DisablePlugin returns, and checks that a second call then has nothing to do.
func disable(t *testing.T, from Containerd) []File {
	t.Helper()
	files, err := DisablePlugin(t.Context(), from)
	require.NoError(t, err)
	write(t, files...)
	again, err := DisablePlugin(t.Context(), from)
	require.NoError(t, err)
	assert.Empty(t, again)
	return files
}

func TestDisablePlugin(t *testing.T) {
	for name, e := range edits {
		t.Run(name, func(t *testing.T) {
			main := e.prepare(t)
			disable(t, Containerd{ConfigFile: main})
			for path, want := range map[string]string{main: e.after, filepath.Join(filepath.Dir(main), "other.toml"): e.importAfter} {
				got, err := os.ReadFile(path)
				require.NoError(t, err)
				assert.Equal(t, pluginNames.Replace(want), string(got))
			}
		})
	}
}

func TestDisablePluginWithNoFile(t *testing.T) {
	path := filepath.Join(t.TempDir(), "containerd/config.toml")
	assert.Equal(t, []File{{Path: path, Content: []byte(pluginNames.Replace("version = 2\ndisabled_plugins = [CRI]\n")), Mode: 0o644}},
		disable(t, Containerd{ConfigFile: path}))
}

func TestDisablePluginKeepsTheLinkAndTheMode(t *testing.T) {
	file, link := configWith(t, "version = 2\n"), filepath.Join(t.TempDir(), "link.toml")
	require.NoError(t, os.Chmod(file, 0o640))
	require.NoError(t, os.Symlink(file, link))
	files := disable(t, Containerd{ConfigFile: link})
	require.Len(t, files, 1)
	assert.Equal(t, File{Path: file, Content: files[0].Content, Mode: 0o640, Secret: true}, files[0])
}

func TestDisablePluginLeavesABadFileAlone(t *testing.T) {
	for content, want := range map[string]string{
		"version = 2\ndisabled_plugins = [\n[debug]\n": "config.toml:3 is not valid TOML",
		"version = 2\ndisabled_plugins = 'cri'\n":      "config.toml:2 is not valid TOML",
		"\xff\xfev\x00": "is not UTF-8 text",
	} {
		_, err := DisablePlugin(t.Context(), Containerd{ConfigFile: configWith(t, content)})
		assert.ErrorContains(t, err, want)
	}
}
