package convert

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
)

// ErrPluginOff means that containerd's configuration disables the CRI plugin, so that it has no settings to read.
var ErrPluginOff = errors.New("containerd's CRI plugin is off")

// Containerd is the node's containerd. An empty field takes containerd's default.
type Containerd struct {
	Binary     string
	ConfigFile string
	// Address is containerd's --address flag, if it has one.
	Address string
}

func (c Containerd) configFile() string {
	return fromRoot(cmp.Or(c.ConfigFile, "/etc/containerd/config.toml"))
}

// pluginState is the configuration as the node's containerd sees it.
type pluginState struct {
	defaults, effective document
	files               []configFile
	// unread says why some files are not among those.
	unread error
}

// isV1 is true of containerd 1.x, which knows no configuration newer than version 2.
func (s *pluginState) isV1() bool { return s.defaults.Version < 3 }

// load asks the node's containerd, and not its library: 1.x replaces a plugin's whole section with an import's
// where 2.x merges them, and each version has its own defaults.
func (c Containerd) load(ctx context.Context) (*pluginState, error) {
	var state pluginState
	var err error
	if state.files, err = readFiles(c.configFile()); errors.Is(err, errSyntax) {
		state.unread = err
	} else if err != nil {
		return nil, err
	}
	if state.defaults, err = c.print(ctx, "config", "default"); err != nil {
		return nil, err
	}
	if len(state.files) == 0 && state.unread == nil {
		state.effective = state.defaults
		return &state, nil
	}
	// In 2.0, dump leaves the CRI section of an older file where it was and prints defaults in the new sections.
	// migrate moves it, and also only prints.
	verb := "migrate"
	if state.isV1() {
		verb = "dump"
	}
	if state.effective, err = c.print(ctx, "--config", c.configFile(), "config", verb); err != nil {
		return nil, cmp.Or(state.unread, state.explainRefusal(err))
	}
	if slices.ContainsFunc(state.effective.Disabled, isPluginName) && (!state.isV1() || state.effective.Plugins[criSection] == nil) {
		return nil, fmt.Errorf("%w in %s: remove it from disabled_plugins to have its settings converted", ErrPluginOff, c.configFile())
	}
	return &state, nil
}

func (s *pluginState) explainRefusal(err error) error {
	for _, file := range s.files {
		if !s.isV1() && bytes.HasPrefix(file.content, []byte(byteOrderMark)) {
			return fmt.Errorf("%s begins with a byte-order mark, which containerd 2 refuses (save it as UTF-8 without one)", file.path)
		}
	}
	return err
}

// mistyped matches 1.x's complaint of a value of the wrong type. It quotes that value, which may be a password.
var mistyped = regexp.MustCompile(`(?s)(Can't convert ).*(\([^()]+\) to )`)

func (c Containerd) print(ctx context.Context, args ...string) (document, error) {
	binary := cmp.Or(c.Binary, "containerd")
	name := binary + " " + strings.Join(args, " ")
	command := exec.CommandContext(ctx, binary, args...)
	// k3s is one program that acts as containerd under that name. 1.x resolves some imports from its working directory.
	command.Args[0], command.Dir = "containerd", string(os.PathSeparator)
	var stderr bytes.Buffer
	command.Stderr = &stderr
	out, err := command.Output()
	if err != nil {
		// Warnings come first, and the last line is the error.
		complaint := strings.TrimSpace(mistyped.ReplaceAllString(stderr.String(), "${1}***${2}"))
		if complaint = complaint[strings.LastIndex(complaint, "\n")+1:]; complaint != "" {
			err = fmt.Errorf("%w: %s", err, complaint)
		}
		return document{}, fmt.Errorf("read containerd's settings with `%s`: %w", name, err)
	}
	printed, err := parseDocument("the output of `"+name+"`", out)
	if err == nil && printed.Version == 0 {
		err = fmt.Errorf("`%s` printed no configuration: is %s containerd?", name, binary)
	}
	return printed, err
}
