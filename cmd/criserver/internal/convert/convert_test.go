package convert

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/spf13/pflag"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v3"

	"github.com/criserver/criserver/internal/config"
)

// secret is the password in every test's input.
const secret = "hunter2"

func newTarget(t *testing.T, backend string) Target {
	return Target{Backend: backend, ConfigFile: filepath.Join(t.TempDir(), "config.yaml")}
}

func write(t *testing.T, files ...File) {
	t.Helper()
	for _, file := range files {
		require.NoError(t, os.MkdirAll(filepath.Dir(file.Path), 0o755))
		require.NoError(t, os.WriteFile(file.Path, file.Content, file.Mode))
	}
}

// install writes a result's files, checks what must hold of any result, and returns the configuration that criserver loads.
func install(t *testing.T, result *Result, target Target) *config.Config {
	t.Helper()
	require.Equal(t, target.ConfigFile, result.Files[0].Path)
	write(t, result.Files...)
	flags := pflag.NewFlagSet("test", pflag.ContinueOnError)
	loader := config.Bind(flags)
	require.NoError(t, flags.Set("config", target.ConfigFile))
	loaded, err := loader.Load()
	require.NoError(t, err)
	assert.Empty(t, loaded.Warnings)
	assert.Equal(t, target.Backend, loaded.Backend)
	assert.Equal(t, config.Default().Endpoint, loaded.Endpoint)
	assert.NotContains(t, fmt.Sprint(result.Dropped, result.Differences), secret)
	for _, file := range result.Files {
		if file.Secret {
			assert.EqualValues(t, 0o600, file.Mode, file.Path)
		} else {
			assert.NotContains(t, string(file.Content), secret, file.Path)
		}
	}
	for _, dropped := range result.Dropped {
		assert.NotEmpty(t, dropped.Reason, dropped.Setting)
	}
	return loaded
}

// assertSettings compares config.yaml with layers of YAML. A later layer replaces a key, or with null removes it.
func assertSettings(t *testing.T, result *Result, layers ...string) {
	t.Helper()
	var got map[string]any
	require.NoError(t, yaml.Unmarshal(result.Files[0].Content, &got))
	want := map[string]any{}
	for _, layer := range layers {
		var keys map[string]any
		require.NoError(t, yaml.Unmarshal([]byte(strings.ReplaceAll(layer, "\t", "")), &keys))
		for key, value := range keys {
			if want[key] = value; value == nil {
				delete(want, key)
			}
		}
	}
	assert.Equal(t, want, got)
}

func droppedNames(result *Result) (names []string) {
	for _, dropped := range result.Dropped {
		names = append(names, dropped.Setting)
	}
	return names
}

func differences(result *Result) string { return strings.Join(result.Differences, "\n") }

// script writes a program that stands in for a daemon's binary.
func script(t *testing.T, body string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "daemon")
	write(t, File{Path: path, Content: []byte("#!/bin/sh\n" + body + "\n"), Mode: 0o755})
	return path
}

func TestTargetIsChecked(t *testing.T) {
	_, err := FromCRIDockerd(nil, Target{Backend: "podman", ConfigFile: config.DefaultFile})
	assert.ErrorContains(t, err, `"podman" is not docker or containerd`)
	_, err = FromCRIDockerd(nil, Target{Backend: config.Docker, ConfigFile: "config.yaml"})
	assert.ErrorContains(t, err, "needs an absolute path")
}

func TestDocListsEveryFlagAndKey(t *testing.T) {
	content, err := os.ReadFile("../../../../docs/migration-settings.md")
	require.NoError(t, err)
	// rows has the rest of the table's row for each name in a first column.
	rows := map[string]string{}
	for line := range strings.Lines(string(content)) {
		if cells := strings.SplitN(line, "|", 3); strings.HasPrefix(line, "| `") {
			for i, name := range strings.Split(cells[1], "`") {
				if i%2 == 1 {
					rows[name] = strings.TrimSpace(cells[2])
				}
			}
		}
	}
	expect := func(name string, isDropped bool) {
		if row, found := rows[name]; assert.True(t, found, "the doc lacks %s", name) {
			assert.Equal(t, isDropped, strings.HasPrefix(row, "Dropped"), "%s: %s", name, row)
		}
		delete(rows, name)
	}
	for _, flag := range criDockerdFlags {
		expect("--"+flag.name, flag.key == "" && flag.reason != "")
	}
	for _, key := range pluginKeys {
		for name := range strings.FieldsSeq(key.names) {
			expect(name, key.reason != "")
		}
	}
	assert.Empty(t, rows, "the code lacks these")
}
