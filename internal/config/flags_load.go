package config

import (
	"errors"
	"fmt"
	"io/fs"
	"os"

	"github.com/spf13/pflag"
)

// Loader combines the defaults, the file and one command line.
type Loader struct {
	commandLine *pflag.FlagSet
	// settings are the flags of the command line that are bound to config.
	settings *pflag.FlagSet
	config   *Config
	file     string
}

// Bind adds a flag for every setting. Call Load once the flags are parsed.
func Bind(commandLine *pflag.FlagSet) *Loader {
	config := Default()
	loader := &Loader{commandLine: commandLine, settings: config.flags(), config: config}
	commandLine.StringVar(&loader.file, "config", DefaultFile, "configuration `file`; the default may be absent, and \"\" reads none")
	commandLine.AddFlagSet(loader.settings)
	bindCRIDockerd(commandLine)
	return loader
}

// Load returns the effective configuration.
func (l *Loader) Load() (*Config, error) {
	err := l.applyFile()
	if err != nil {
		return nil, err
	}
	config := l.config
	if config.Warnings, err = reviewCRIDockerd(l.commandLine); err != nil {
		return nil, err
	}
	if host := os.Getenv("DOCKER_HOST"); host != "" && config.Backend == Docker && !l.settings.Changed("docker-endpoint") {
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
	for backend, names := range usedOnlyBy {
		for _, name := range names {
			if flag := l.settings.Lookup(name); backend != config.Backend && flag.Value.String() != flag.DefValue {
				config.Warnings = append(config.Warnings, fmt.Sprintf("%s has no effect on the %s backend", name, config.Backend))
			}
		}
	}
	return config, nil
}

func (l *Loader) applyFile() error {
	if l.file == "" {
		return nil
	}
	content, err := os.ReadFile(l.file)
	if errors.Is(err, fs.ErrNotExist) && !l.commandLine.Changed("config") {
		return nil
	} else if err != nil {
		return fmt.Errorf("read the configuration: %w", err)
	}
	root, err := parseYAML(l.file, content)
	if root == nil {
		return err
	}
	if located, failed := errors.AsType[lineError](setFlags(l.settings, root)); failed {
		return fmt.Errorf("%s:%d: %w", l.file, located.line, located)
	}
	return nil
}

// ExplainFlagError adds the nearest valid name to the error for an unknown flag.
func ExplainFlagError(flags *pflag.FlagSet, err error) error {
	unknown, ok := errors.AsType[*pflag.NotExistError](err)
	if !ok || unknown.GetSpecifiedShortnames() != "" {
		return err
	}
	return fmt.Errorf("%w (nearest: --%s)", err, nearest(unknown.GetSpecifiedName(), visibleNames(flags)))
}

func visibleNames(flags *pflag.FlagSet) (names []string) {
	flags.VisitAll(func(flag *pflag.Flag) {
		if !flag.Hidden {
			names = append(names, flag.Name)
		}
	})
	return names
}
