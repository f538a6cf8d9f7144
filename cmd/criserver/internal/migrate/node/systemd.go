package node

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"

	"github.com/coreos/go-systemd/v22/util"
)

// UnitDirectory holds the operator's units and drop-ins, which beat those of packages.
const UnitDirectory = "/etc/systemd/system"

// Unit is what systemd knows of a unit.
type Unit struct {
	// Name is the unit's own, even if it was asked for by an alias.
	Name                    string
	Loaded, Active, Enabled bool
	// Linked is set if the unit's file is a link in [UnitDirectory], which disabling would delete.
	Linked  bool
	MainPID int
	// Files are the unit's file and then its drop-ins, in the order in which they apply.
	Files            []string
	EnvironmentFiles []string
	// Sockets are the units that start this one on a connection.
	Sockets []string
	// Requires start with this unit. It cannot run at all unless those in Needs are active.
	Requires, Needs []string
	// Dependents stop and restart with this unit.
	Dependents []string
}

// Systemd is the node's service manager.
type Systemd interface {
	// Running reports whether systemd manages this machine.
	Running() bool
	Show(ctx context.Context, unit string) (Unit, error)
	// Activated returns the service that a connection to a socket starts, or "".
	Activated(ctx context.Context, socket string) (string, error)
	// Do runs systemctl for its effect.
	Do(ctx context.Context, args ...string) error
}

// Systemctl is this machine's [Systemd].
type Systemctl struct{}

// Running implements [Systemd].
func (Systemctl) Running() bool { return util.IsRunningSystemd() }

// Show implements [Systemd].
func (Systemctl) Show(ctx context.Context, name string) (Unit, error) {
	text, err := systemctl(ctx, "show", "--property=Id,LoadState,ActiveState,UnitFileState,MainPID,FragmentPath,DropInPaths,"+
		"EnvironmentFiles,TriggeredBy,Requires,BindsTo,Requisite,RequiredBy,BoundBy,ConsistsOf", "--", name)
	if err != nil {
		return Unit{}, err
	}
	unit := parseUnit(text)
	_, err = os.Readlink(filepath.Join(UnitDirectory, unit.Name))
	unit.Linked = err == nil
	return unit, nil
}

func parseUnit(text string) (unit Unit) {
	for line := range strings.Lines(text) {
		key, value, _ := strings.Cut(strings.TrimSpace(line), "=")
		words := strings.Fields(value)
		switch key {
		case "Id":
			unit.Name = value
		case "LoadState":
			unit.Loaded = value == "loaded"
		case "ActiveState":
			unit.Active = value == "active" || value == "reloading"
		case "UnitFileState":
			unit.Enabled = value == "enabled"
		case "MainPID":
			unit.MainPID, _ = strconv.Atoi(value)
		case "FragmentPath":
			unit.Files = append(words, unit.Files...)
		case "DropInPaths":
			unit.Files = append(unit.Files, words...)
		case "EnvironmentFiles", "EnvironmentFile": // The second is systemd 239 and older.
			if path, _, _ := strings.Cut(value, " (ignore_errors="); path != "" {
				unit.EnvironmentFiles = append(unit.EnvironmentFiles, path)
			}
		case "TriggeredBy":
			unit.Sockets = words
		case "Requires":
			unit.Requires = words
		case "BindsTo", "Requisite":
			unit.Needs = append(unit.Needs, words...)
		case "RequiredBy", "BoundBy", "ConsistsOf":
			unit.Dependents = append(unit.Dependents, words...)
		}
	}
	return unit
}

// Activated implements [Systemd].
func (Systemctl) Activated(ctx context.Context, socket string) (string, error) {
	text, err := systemctl(ctx, "list-sockets", "--no-legend", "--full")
	if err != nil {
		return "", err
	}
	for line := range strings.Lines(text) {
		// The columns are the address, the socket's unit, and the service.
		if words := strings.Fields(line); len(words) == 3 && SameSocket(words[0], socket) {
			return words[2], nil
		}
	}
	return "", nil
}

// Do implements [Systemd].
func (Systemctl) Do(ctx context.Context, args ...string) error {
	_, err := systemctl(ctx, args...)
	return err
}

func systemctl(ctx context.Context, args ...string) (string, error) {
	var stderr bytes.Buffer
	command := exec.CommandContext(ctx, "systemctl", args...)
	command.Stderr = &stderr
	// Keep a terminal's Ctrl-C from it, since that must not cut the way back short.
	// It dies with us, or it could start a unit after the next run has stopped that.
	command.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	output, err := command.Output()
	if err != nil {
		if ctx.Err() != nil {
			err = context.Cause(ctx)
		}
		return "", fmt.Errorf("systemctl %s: %w", strings.Join(args, " "), withOutput(err, stderr.String()))
	}
	return string(output), nil
}

func withOutput(err error, output string) error {
	if output = strings.Join(strings.Fields(output), " "); output == "" {
		return err
	}
	return fmt.Errorf("%w: %s", err, output)
}
