package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"
	"time"

	"github.com/sirupsen/logrus"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/criserver/criserver/cmd/criserver/internal/check"
	"github.com/criserver/criserver/cmd/criserver/internal/convert"
	"github.com/criserver/criserver/cmd/criserver/internal/migrate"
	"github.com/criserver/criserver/cmd/criserver/internal/migrate/kubelet"
	"github.com/criserver/criserver/cmd/criserver/internal/migrate/node"
	"github.com/criserver/criserver/cmd/criserver/internal/migrate/pods"
	"github.com/criserver/criserver/internal/config"
)

// dropInDirectory is where the installed server finds its drop-ins.
var dropInDirectory = filepath.Join(filepath.Dir(config.DefaultFile), "config.d")

func newMigrateCommand() *cobra.Command {
	command := &cobra.Command{
		Use:   "migrate",
		Short: "Move this node from cri-dockerd or containerd's CRI plugin to criserver, or back",
		Long: "Find kubelet's CRI server, and print the plan for a move to criserver: its settings, what will differ,\n" +
			"what happens to each pod, and the steps. Only --apply and --rollback change anything, and either can be\n" +
			"run again if it was cut short. The node keeps its daemon, unless --backend names the other.",
		Args: cobra.NoArgs,
	}
	flags := command.Flags()
	apply := flags.Bool("apply", false, "carry the plan out, and put the node back if a step fails")
	rollback := flags.Bool("rollback", false, "stop criserver's pods gracefully, and return to the old server")
	timeout := flags.Duration("timeout", 5*time.Minute, "how long to wait for a unit, for a server, and for the pods to run")
	containerdConfig := flags.String("containerd-config", "", "print only the settings for this containerd configuration `file`; needs no kubelet")
	command.MarkFlagsMutuallyExclusive("apply", "rollback", "containerd-config")
	command.RunE = func(command *cobra.Command, _ []string) error {
		backend, err := migrationBackend(command.InheritedFlags())
		if err != nil {
			return err
		}
		if *timeout <= 0 {
			return fmt.Errorf("--timeout: %s is not a positive duration", *timeout)
		}
		// The backend and CNI log the faults that they meet, which the steps report themselves.
		logrus.SetOutput(io.Discard)
		ctx, mover := command.Context(), &migrate.Mover{
			Files: node.Disk{}, Systemd: node.Systemctl{}, Processes: node.Proc{}, Criserver: thisProgram{},
			Dial: pods.Dial, KubeletHealthy: kubelet.Healthy,
			Backend: backend, Timeout: *timeout, Out: command.OutOrStdout(),
		}
		switch {
		case flags.Changed("containerd-config"):
			path, err := filepath.Abs(*containerdConfig)
			if err != nil {
				return err
			}
			return mover.ShowSettings(ctx, path)
		case os.Geteuid() != 0:
			return errors.New("only root can ask the node's CRI server (run this with sudo)")
		case *apply:
			return changeNode(ctx, mover.Apply)
		case *rollback:
			return changeNode(ctx, mover.Rollback)
		}
		return mover.Show(ctx)
	}
	return command
}

// migrationBackend returns --backend, or "". It refuses the other settings, since the server's unit would not get them.
func migrationBackend(settings *pflag.FlagSet) (backend string, err error) {
	settings.VisitAll(func(flag *pflag.Flag) {
		switch {
		case !flag.Changed:
		case flag.Name == "backend":
			backend = flag.Value.String()
		default:
			err = fmt.Errorf("--%s has no effect on a move, which writes %s (put settings of your own in %s)", flag.Name, config.DefaultFile, dropInDirectory)
		}
	})
	return backend, err
}

func changeNode(ctx context.Context, change func(context.Context) error) error {
	lock, err := node.Lock(migrate.Directory)
	if err != nil {
		return err
	}
	defer lock.Close()
	// A login that drops must not end the move while kubelet is off.
	signal.Ignore(syscall.SIGHUP, syscall.SIGPIPE)
	return change(ctx)
}

// thisProgram gives a move the parts of criserver that it needs.
type thisProgram struct{}

func (thisProgram) CRIDockerdDefaults(ctx context.Context, binary string) ([]string, error) {
	return convert.CRIDockerdDefaults(ctx, binary)
}

func (thisProgram) AskDocker(ctx context.Context, endpoint string) (*convert.Docker, error) {
	return convert.AskDocker(ctx, endpoint)
}

func (thisProgram) FromCRIDockerd(args []string, target convert.Target) (*convert.Result, error) {
	return convert.FromCRIDockerd(args, target)
}

func (thisProgram) FromContainerd(ctx context.Context, from convert.Containerd, target convert.Target) (*convert.Result, error) {
	return convert.FromContainerd(ctx, from, target)
}

func (thisProgram) DisablePlugin(ctx context.Context, from convert.Containerd) ([]convert.File, error) {
	return convert.DisablePlugin(ctx, from)
}

func (thisProgram) Settings(configFile []byte) (*config.Config, error) {
	dir, err := os.MkdirTemp("", "criserver-migrate-")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir)
	file := filepath.Join(dir, filepath.Base(config.DefaultFile))
	if err := os.WriteFile(file, configFile, 0o600); err != nil {
		return nil, err
	}
	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	loader := config.Bind(flags)
	if err := flags.Parse([]string{"--config", file, "--config-dir", dropInDirectory}); err != nil {
		return nil, err
	}
	return loader.Load()
}

func (thisProgram) Check(ctx context.Context, settings *config.Config, kubeletDir string) (*check.Report, error) {
	return checkNode(ctx, settings, kubeletDir)
}

func (thisProgram) SurveyAdoption(ctx context.Context, settings *config.Config) (map[string]error, error) {
	return surveyAdoption(ctx, settings)
}

func (thisProgram) ForgetAdopted(settings *config.Config) error { return forgetAdopted(settings) }
