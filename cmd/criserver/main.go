// Command criserver serves the Kubernetes Container Runtime Interface over Docker Engine or containerd.
package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"runtime/debug"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/criserver/criserver/internal/config"
)

// gcPercent is below Go's 100: the heap is small, so collecting it often costs little, and a node keeps the memory.
const gcPercent = 40

func main() {
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(gcPercent)
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM, syscall.SIGINT)
	// A second signal ends the process at once.
	context.AfterFunc(ctx, stop)
	if err := newRootCommand().ExecuteContext(ctx); err != nil {
		reportFatal(err)
		os.Exit(1)
	}
}

func newRootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:           "criserver",
		Short:         "Serve the Kubernetes Container Runtime Interface over Docker Engine or containerd",
		Version:       buildVersion(),
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	root.SetVersionTemplate("criserver {{.Version}}\n")
	root.SetFlagErrorFunc(func(command *cobra.Command, err error) error {
		return config.ExplainFlagError(command.Flags(), err)
	})
	loader := config.Bind(root.PersistentFlags())
	showBuild := root.Flags().Bool("buildinfo", false, "print the version, the commit and the Go version")
	root.RunE = func(command *cobra.Command, _ []string) error {
		if *showBuild {
			_, err := fmt.Fprint(command.OutOrStdout(), buildInfo())
			return err
		}
		settings, err := loader.Load()
		if err != nil {
			return err
		}
		if err := configureLog(settings); err != nil {
			return err
		}
		return serve(command.Context(), loader, settings)
	}
	root.AddCommand(newConfigCommand(loader), newCheckCommand(loader), newMigrateCommand())
	return root
}
