package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"path/filepath"

	"github.com/opencontainers/selinux/go-selinux"
	"github.com/sirupsen/logrus"
	"github.com/spf13/cobra"

	"github.com/criserver/criserver/cmd/criserver/internal/check"
	"github.com/criserver/criserver/internal/config"
	"github.com/criserver/criserver/internal/spec"
	"github.com/criserver/criserver/internal/state"
)

func newCheckCommand(loader *config.Loader) *cobra.Command {
	command := &cobra.Command{
		Use:   "check",
		Short: "Say what would keep pods from running on this node, and how to fix it",
		Long: "Look at the node as a server with these flags and this file would, and print each finding with its fix.\n" +
			"It changes nothing, and may run beside the server. It exits with 1 where pods would not run.",
		Args: cobra.NoArgs,
	}
	output := command.Flags().StringP("output", "o", config.Text, "text or json")
	kubeletDir := command.Flags().String("kubelet-directory", "/var/lib/kubelet", "kubelet's --root-dir")
	command.RunE = func(command *cobra.Command, _ []string) error {
		write, known := map[string]func(*check.Report, io.Writer) error{
			config.Text: (*check.Report).WriteText,
			config.JSON: (*check.Report).WriteJSON,
		}[*output]
		if !known {
			return fmt.Errorf("--output: %q is not text or json", *output)
		}
		settings, err := loader.Load()
		if err != nil {
			return err
		}
		// The backend and CNI log the faults that they meet. The report has the same faults, so keep them off stderr.
		logrus.SetOutput(io.Discard)
		report, err := checkNode(command.Context(), settings, *kubeletDir)
		if err != nil {
			return err
		}
		if err := write(report, command.OutOrStdout()); err != nil {
			return err
		}
		if !report.PodsCanRun() {
			return errors.New("pods would not run on this node: see the errors above")
		}
		return nil
	}
	return command
}

func checkNode(ctx context.Context, settings *config.Config, kubeletDir string) (*check.Report, error) {
	dirs, err := resolveDirectories(settings)
	if err != nil {
		return nil, err
	}
	if kubeletDir, err = filepath.Abs(kubeletDir); err == nil {
		kubeletDir, err = resolveLinks(kubeletDir)
	}
	if err != nil {
		return nil, fmt.Errorf("--kubelet-directory: %w", err)
	}
	daemon, err := newBackend(settings, dirs, nil)
	if err != nil {
		return nil, err
	}
	report := check.Run(ctx, check.Node{
		Config:      settings,
		Daemon:      daemon,
		OtherDaemon: otherDaemon(settings, dirs),
		CRIDockerd:  newCRIDockerd(settings, dirs, nil),
		Adopted:     dirs.holds,
		Network:     newCNI(settings, dirs, nil).Check,
		Root:        "/",
		KubeletDir:  kubeletDir,
		SELinux:     selinux.GetEnabled(),
		Rlimits:     spec.ProbeRlimitCeilings(),
		SavedDriver: func() (string, error) {
			node, err := state.ReadNode(dirs.root)
			return node.GetCgroupDriver(), err
		},
	})
	return report, daemon.Close()
}
