package convert

import (
	"bytes"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/pflag"
	"go.yaml.in/yaml/v3"

	"github.com/criserver/criserver/internal/config"
)

// draft is a Result in the making. It holds criserver's settings as the texts of their flags.
type draft struct {
	Result
	target   Target
	settings map[string]string
}

func newDraft(target Target) (*draft, error) {
	if target.Backend != config.Docker && target.Backend != config.Containerd {
		return nil, fmt.Errorf("the backend %q is not %s or %s", target.Backend, config.Docker, config.Containerd)
	}
	if !filepath.IsAbs(target.ConfigFile) {
		return nil, fmt.Errorf("criserver's configuration file %q needs an absolute path, such as %s", target.ConfigFile, config.DefaultFile)
	}
	return &draft{target: target, settings: map[string]string{
		"backend": target.Backend,
		// Both old servers create a missing hostPath, wherever it is.
		"create-missing-host-paths": "true",
		// Without it, the loader would read DOCKER_HOST from the shell of whoever runs the command.
		"docker-endpoint": config.Default().DockerEndpoint,
	}}, nil
}

func (d *draft) onDocker() bool { return d.target.Backend == config.Docker }

// carry gives key the value of the old setting, or drops that setting if criserver refuses the value.
func (d *draft) carry(old, key, value string) {
	if err := d.set(key, value); err != nil {
		d.drop(old, value, fmt.Sprintf("%s does not take it: %v", key, err))
	}
}

func (d *draft) set(key, value string) error {
	if err := check(key, value); err != nil {
		return err
	}
	d.settings[key] = value
	return nil
}

func (d *draft) drop(setting, value, reason string) {
	if dropped := withoutLogins(Dropped{setting, value, reason}); !slices.Contains(d.Dropped, dropped) {
		d.Dropped = append(d.Dropped, dropped)
	}
}

func (d *draft) differs(format string, args ...any) {
	d.Differences = append(d.Differences, fmt.Sprintf(format, args...))
}

// differsOnContainerd adds what the containerd backend does unlike either old server.
func (d *draft) differsOnContainerd() {
	d.differs("fsync does nothing on a container's writable layer, unless containerd-volatile-layers is false; volumes are not affected.")
	d.differs("The default seccomp and AppArmor profiles are those of containerd 2.4, and the AppArmor one is named criserver-default.")
}

// beside returns the path of a generated file.
func (d *draft) beside(name string) string {
	return filepath.Join(filepath.Dir(d.target.ConfigFile), name)
}

// finish puts config.yaml before the other files.
func (d *draft) finish(source string) (*Result, error) {
	flags := pflag.NewFlagSet("settings", pflag.ContinueOnError)
	loader := config.Bind(flags)
	err := flags.Set("config", "")
	for key, value := range d.settings {
		err = errors.Join(err, flags.Set(key, value))
	}
	if err != nil {
		return nil, err
	}
	loaded, err := loader.Load()
	if err != nil {
		return nil, fmt.Errorf("the settings of %s do not fit criserver: %w", source, err)
	}
	changes, err := changedKeys(loaded)
	if err != nil {
		return nil, err
	}
	content := fmt.Appendf(nil, "# Made by `criserver migrate` from the settings of %s.\n%s", source, changes)
	d.Files = slices.Insert(d.Files, 0, File{Path: d.target.ConfigFile, Content: content, Mode: 0o644})
	return &d.Result, nil
}

// check returns criserver's objection to one setting, if it has any.
func check(key, value string) error {
	flags := pflag.NewFlagSet("settings", pflag.ContinueOnError)
	config.Bind(flags)
	flag := flags.Lookup(key)
	if flag == nil {
		return fmt.Errorf("criserver has no setting %s", key)
	}
	return flag.Value.Set(value)
}

// changedKeys returns, as YAML, the backend and each setting that differs from its default.
func changedKeys(loaded *config.Config) ([]byte, error) {
	var defaults map[string]any
	var document yaml.Node
	if err := errors.Join(decodeConfig(config.Default(), &defaults), decodeConfig(loaded, &document)); err != nil {
		return nil, err
	}
	changed := yaml.Node{Kind: yaml.MappingNode}
	for entry := range slices.Chunk(document.Content[0].Content, 2) {
		var value any
		if err := entry[1].Decode(&value); err != nil {
			return nil, err
		}
		if key := entry[0].Value; key == "backend" || fmt.Sprint(value) != fmt.Sprint(defaults[key]) {
			changed.Content = append(changed.Content, entry...)
		}
	}
	var out bytes.Buffer
	encoder := yaml.NewEncoder(&out)
	encoder.SetIndent(2)
	err := errors.Join(encoder.Encode(&changed), encoder.Close())
	return out.Bytes(), err
}

func decodeConfig[T any](from *config.Config, into *T) error {
	text, err := from.YAML()
	if err != nil {
		return err
	}
	return yaml.Unmarshal(text, into)
}

// fromRoot resolves a path as a daemon under systemd does, whose working directory is /.
func fromRoot(path string) string {
	if path == "" {
		return ""
	}
	return filepath.Join("/", path)
}

// pathList returns the text of a flag that takes paths.
func pathList(paths []string) string {
	var resolved []string
	for _, path := range paths {
		if path = strings.TrimSpace(path); path != "" {
			resolved = append(resolved, fromRoot(path))
		}
	}
	return strings.Join(resolved, ",")
}

// carryCNIBinDirs leaves the default alone if it begins with the same directories, since it then finds the same plugins.
func (d *draft) carryCNIBinDirs(old string, dirs []string) {
	list := pathList(dirs)
	if list != "" && !strings.HasPrefix(pathList(config.Default().CNIBinDirs)+",", list+",") {
		d.carry(old, "cni-bin-dir", list)
	}
}
