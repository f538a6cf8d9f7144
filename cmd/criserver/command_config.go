package main

import (
	"fmt"

	"github.com/spf13/cobra"

	"github.com/criserver/criserver/internal/config"
)

func newConfigCommand(loader *config.Loader) *cobra.Command {
	command := &cobra.Command{
		Use:   "config",
		Short: "Print the configuration that these flags and the file add up to",
		Args:  cobra.NoArgs,
	}
	output := command.Flags().StringP("output", "o", "yaml", "yaml or json")
	command.RunE = func(command *cobra.Command, _ []string) error {
		settings, err := loader.Load()
		if err != nil {
			return err
		}
		for _, warning := range settings.Warnings {
			command.PrintErrln("warning:", warning)
		}
		render, known := map[string]func() ([]byte, error){"yaml": settings.YAML, "json": settings.JSON}[*output]
		if !known {
			return fmt.Errorf("--output: %q is not yaml or json", *output)
		}
		text, err := render()
		if err != nil {
			return err
		}
		_, err = command.OutOrStdout().Write(text)
		return err
	}
	return command
}
