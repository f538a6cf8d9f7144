package config

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"

	"github.com/spf13/pflag"
)

const handlersKey = "runtime-handlers"

// Loader combines the defaults, the file, its drop-ins and one command line.
type Loader struct {
	commandLine *pflag.FlagSet
	// given are the command line's settings, in order. Each Load sets them again, on new defaults.
	given     []assignment
	file, dir string
}

type assignment struct{ name, text string }

// recorded is a flag's value that also keeps each text that it is set to.
type recorded struct {
	pflag.Value
	name   string
	loader *Loader
}

func (r recorded) Set(text string) error {
	r.loader.given = append(r.loader.given, assignment{r.name, text})
	return r.Value.Set(text)
}

// Bind adds a flag for every setting. Call Load once the flags are parsed.
func Bind(commandLine *pflag.FlagSet) *Loader {
	loader := &Loader{commandLine: commandLine}
	commandLine.StringVar(&loader.file, "config", DefaultFile, "configuration `file`; the default may be absent, and \"\" reads none")
	commandLine.StringVar(&loader.dir, "config-dir", "", "`directory` of *.yaml files that are read after it, or \"\" for none (default: "+dropInDir+" beside the file)")
	Default().flags().VisitAll(func(flag *pflag.Flag) {
		flag.Value = recorded{flag.Value, flag.Name, loader}
		commandLine.AddFlag(flag)
	})
	bindCRIDockerd(commandLine)
	return loader
}

// loading is one reading of the configuration.
type loading struct {
	config *Config
	// settings are bound to config. Those of the command line are marked as changed.
	settings     *pflag.FlagSet
	flagHandlers map[string]Handler
	// origins has the file and line of each key that a file has set.
	origins map[string]string
}

// Load reads the files, and returns the effective configuration. Each call makes a new one.
func (l *Loader) Load() (*Config, error) {
	config := Default()
	load := &loading{config: config, settings: config.flags(), origins: map[string]string{}}
	for _, flag := range l.given {
		if err := load.settings.Set(flag.name, flag.text); err != nil {
			return nil, err
		}
	}
	load.flagHandlers = maps.Clone(config.RuntimeHandlers)
	if l.file != "" {
		_, err := os.Stat(l.file)
		if !errors.Is(err, fs.ErrNotExist) || l.commandLine.Changed("config") {
			if err := load.applyFile(l.file, false); err != nil {
				return nil, err
			}
		}
	}
	if err := load.applyDropIns(l.dropInDir()); err != nil {
		return nil, err
	}
	warnings, err := reviewCRIDockerd(l.commandLine)
	if err != nil {
		return nil, err
	}
	config.Warnings = append(config.Warnings, warnings...)
	if err := load.review(); err != nil {
		return nil, err
	}
	return config, nil
}

func (l *Loader) dropInDir() string {
	if l.commandLine.Changed("config-dir") || l.file == "" {
		return l.dir
	}
	return filepath.Join(filepath.Dir(l.file), dropInDir)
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
