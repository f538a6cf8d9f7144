package cniconf

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const everyValue = `{
  "cniVersion": "1.0.0", "name": "pods",
  "plugins": [{"type": "ptp", "first": "{{.PodCIDR}}", "all": "{{.PodCIDRRanges}}",
    "routes": "{{range .Routes -}}
      {{.}};
    {{- end}}"}]
}
`

func templateOf(t *testing.T, text string) Template {
	path := filepath.Join(t.TempDir(), "pods.tmpl")
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return Template(path)
}

func pluginIn(t *testing.T, dir string) string {
	_, list, err := Read(dir)
	require.NoError(t, err)
	return string(list.Plugins[0].Bytes)
}

func TestTemplateGetsThePluginsValues(t *testing.T) {
	for cidrs, want := range map[string]string{
		"10.1.0.0/24":           `"first": "10.1.0.0/24", "all": "[10.1.0.0/24]", "routes": "0.0.0.0/0;"`,
		"fd00::/64":             `"first": "fd00::/64", "all": "[fd00::/64]", "routes": "::/0;"`,
		"fd00::/64 10.1.0.0/24": `"first": "fd00::/64", "all": "[fd00::/64 10.1.0.0/24]", "routes": "0.0.0.0/0;::/0;"`,
	} {
		for _, text := range []string{everyValue, "\uFEFF\r\n" + strings.ReplaceAll(everyValue, "\n", "\r\n")} {
			dir := filepath.Join(t.TempDir(), "not", "yet")
			wrote, err := templateOf(t, text).Write(dir, strings.Fields(cidrs), false)
			require.NoError(t, err)
			assert.True(t, wrote)
			assert.JSONEq(t, `{"type": "ptp", `+want+`}`, pluginIn(t, dir))
			written, err := os.ReadFile(filepath.Join(dir, RenderedFile))
			require.NoError(t, err)
			assert.NotContains(t, string(written), "\uFEFF", "other programs read this file")
		}
	}
}

func TestTemplateReplacesOnlyItsOwnResult(t *testing.T) {
	template, dir := templateOf(t, everyValue), t.TempDir()
	write := func(cidr string, replace bool) bool {
		wrote, err := template.Write(dir, []string{cidr}, replace)
		require.NoError(t, err)
		return wrote
	}
	other := filepath.Join(dir, "99-other.conf")
	require.NoError(t, os.WriteFile(other, []byte("broken"), 0o600))
	assert.False(t, write("10.1.0.0/24", true))
	require.NoError(t, os.Remove(other))
	assert.True(t, write("10.1.0.0/24", false))
	assert.False(t, write("10.2.0.0/24", false))
	assert.True(t, write("10.3.0.0/24", true))
	require.NoError(t, os.WriteFile(other, []byte("broken"), 0o600))
	assert.False(t, write("10.4.0.0/24", true))
	assert.Contains(t, pluginIn(t, dir), "10.3.0.0/24")
}

func TestBadTemplateIsNamedAndWritesNothing(t *testing.T) {
	for want, text := range map[string]string{
		"pods.tmpl:2: unclosed action": "\n{{.PodCIDR",
		"can't evaluate field PodCidr": "{{.PodCidr}}",
		"line 2":                       "{\n\"subnet\": {{.PodCIDR}}}",
		"no name":                      `{"type": "ptp"}`,
		"unexpected end":               "",
		"not UTF-8":                    "\xff\xfe{\x00}\x00",
	} {
		template, dir := templateOf(t, text), t.TempDir()
		_, err := template.Sample()
		require.ErrorContains(t, err, want)
		require.ErrorContains(t, err, string(template))
		_, err = template.Write(dir, []string{"10.1.0.0/24"}, true)
		require.ErrorContains(t, err, want)
		left, _ := os.ReadDir(dir)
		assert.Empty(t, left)
	}
}

func TestTemplateMayNeedBothAddressFamilies(t *testing.T) {
	template := templateOf(t, `{"name": "pods", "type": "ptp", "second": "{{index .PodCIDRRanges 1}}"}`)
	_, err := template.Sample()
	require.NoError(t, err)
	_, err = template.Write(t.TempDir(), []string{"10.1.0.0/24"}, false)
	require.ErrorContains(t, err, "out of range")
}
