package config

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"

	"github.com/spf13/pflag"
	"go.yaml.in/yaml/v3"
)

// Loader combines the defaults, the file and one command line.
type Loader struct {
	flags  *pflag.FlagSet
	config *Config
	file   string
}

// Bind adds a flag for every setting. Call Load once the flags are parsed.
func Bind(flags *pflag.FlagSet) *Loader {
	loader := &Loader{flags: flags, config: Default()}
	flags.StringVar(&loader.file, "config", DefaultFile, "configuration `file`; the default may be absent, and \"\" reads none")
	for _, setting := range loader.config.settings() {
		flag := flags.VarPF(setting.value, setting.name, "", setting.usage)
		if setting.value.Type() == "bool" {
			flag.NoOptDefVal = "true"
		}
	}
	bindCRIDockerd(flags)
	return loader
}

// Load returns the effective configuration.
func (l *Loader) Load() (*Config, error) {
	inFile, err := l.applyFile()
	if err != nil {
		return nil, err
	}
	config := l.config
	if config.Warnings, err = reviewCRIDockerd(l.flags); err != nil {
		return nil, err
	}
	if host := os.Getenv("DOCKER_HOST"); host != "" && config.Backend == Docker && !inFile["docker-endpoint"] && !l.flags.Changed("docker-endpoint") {
		if config.DockerEndpoint, err = parseSocket(host); err != nil {
			return nil, fmt.Errorf("DOCKER_HOST: %w", err)
		}
	}
	if config.Backend == Docker && config.NRISocket != "" {
		return nil, errors.New("nri-socket: NRI plugins need the containerd backend")
	}
	if len(config.CNIBinDirs) == 0 {
		return nil, errors.New("cni-bin-dir: name at least one directory")
	}
	defaults := Default().settings()
	for i, setting := range config.settings() {
		if setting.only != "" && setting.only != config.Backend && setting.value.String() != defaults[i].value.String() {
			config.Warnings = append(config.Warnings, fmt.Sprintf("%s has no effect on the %s backend", setting.name, config.Backend))
		}
	}
	return config, nil
}

// applyFile sets what the file holds and no flag has set, and returns the file's keys.
func (l *Loader) applyFile() (map[string]bool, error) {
	keys := map[string]bool{}
	if l.file == "" {
		return keys, nil
	}
	content, err := os.ReadFile(l.file)
	if errors.Is(err, fs.ErrNotExist) && !l.flags.Changed("config") {
		return keys, nil
	} else if err != nil {
		return nil, fmt.Errorf("read the configuration: %w", err)
	}
	// A value that a flag overrides must still be valid, or the fault would wait for the day the flag goes.
	effective, overridden := l.config.settings(), Default().settings()
	names := Names()
	return keys, readFile(l.file, content, func(key string, node *yaml.Node) error {
		i := slices.Index(names, key)
		if i < 0 {
			return unknownKey(key, names)
		}
		keys[key] = true
		target := effective[i].value
		if l.flags.Changed(key) {
			target = overridden[i].value
		}
		if err := target.decode(node); err != nil {
			return fmt.Errorf("%s: %w", key, err)
		}
		return nil
	})
}

// Names lists the settings.
func Names() []string {
	var names []string
	for _, setting := range Default().settings() {
		names = append(names, setting.name)
	}
	return names
}

// ExplainFlagError adds the nearest valid name to the error for an unknown flag.
func ExplainFlagError(flags *pflag.FlagSet, err error) error {
	unknown, ok := errors.AsType[*pflag.NotExistError](err)
	if !ok || unknown.GetSpecifiedShortnames() != "" {
		return err
	}
	var names []string
	flags.VisitAll(func(flag *pflag.Flag) {
		if !flag.Hidden {
			names = append(names, flag.Name)
		}
	})
	return fmt.Errorf("%w (nearest: --%s)", err, nearest(unknown.GetSpecifiedName(), names))
}
