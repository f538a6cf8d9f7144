package testbed

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	nodeDir          = "/var/lib/testbed"
	nodeServerBinary = nodeDir + "/bin/criserver"
	// systemPath comes before the caller's PATH, so that the daemons and their clients are the distribution's.
	systemPath = "/usr/sbin:/usr/bin:/sbin:/bin"
)

// nodeEnvironment installs the node's programs, and returns the environment that finds them.
func (s *suite) nodeEnvironment(ctx context.Context) ([]string, error) {
	env := slices.DeleteFunc(os.Environ(), pointsOffNode)
	// A program with the race detector sleeps a whole second before it exits, and tests restart the server
	// hundreds of times. The caller's options come last, so they win.
	env = append(env, "GORACE=atexit_sleep_ms=50 "+os.Getenv("GORACE"))
	if OnHost() {
		return env, nil
	}
	tools, err := installTools(ctx, append([]string{"packages", "cri-tools", "crun"}, s.tools...)...)
	if err != nil {
		return nil, err
	}
	paths := map[string]string{Debian: strings.Join([]string{filepath.Dir(nodeServerBinary), tools, systemPath, os.Getenv("PATH")}, ":")}
	if IsLatest() || s.bothStacks {
		latest, err := installTools(ctx, "containerd", "runc", "dockerd")
		if err != nil {
			return nil, err
		}
		paths[Latest] = latest + ":" + paths[Debian]
	}
	for stack, path := range paths {
		env = append(env, stackPathVariable(stack)+"="+path)
	}
	// The node has a home of its own, but a test may still compile a program.
	for _, name := range []string{"GOCACHE", "GOMODCACHE"} {
		value, err := output(exec.CommandContext(ctx, "go", "env", name))
		if err != nil {
			return nil, err
		}
		env = append(env, name+"="+value)
	}
	return append(env, "PATH="+paths[Stack()], "HOME="+nodeDir+"/home", "TMPDIR=/var/tmp"), nil
}

func stackPathVariable(stack string) string { return "TESTBED_PATH_" + strings.ToUpper(stack) }

// pointsOffNode picks out the variables that would send a program to something of the caller's.
func pointsOffNode(variable string) bool {
	name, _, _ := strings.Cut(strings.ToUpper(variable), "=")
	prefixes := []string{"DOCKER_", "CONTAINERD_", "CONTAINER_RUNTIME_", "IMAGE_SERVICE_", "KUBE", "XDG_", "DBUS_", "SSL_CERT_", "NOTIFY_SOCKET", "LISTEN_"}
	return strings.HasSuffix(name, "_PROXY") || slices.ContainsFunc(prefixes, func(prefix string) bool {
		return strings.HasPrefix(name, prefix)
	})
}

// installTools returns the tools' directories as a search path.
func installTools(ctx context.Context, names ...string) (string, error) {
	root, err := moduleRoot(ctx)
	if err != nil {
		return "", err
	}
	dirs, err := output(exec.CommandContext(ctx, filepath.Join(root, "test/tools/install"), names...))
	return strings.ReplaceAll(dirs, "\n", ":"), err
}

func moduleRoot(ctx context.Context) (string, error) {
	goMod, err := output(exec.CommandContext(ctx, "go", "env", "GOMOD"))
	return filepath.Dir(goMod), err
}

// loadServer returns the server binary. Each node gets a copy, which a later build cannot replace under it.
func loadServer(ctx context.Context) ([]byte, error) {
	if IsBuiltin() {
		return nil, nil
	}
	if path := os.Getenv("CRISERVER"); path != "" {
		return os.ReadFile(path)
	}
	root, err := moduleRoot(ctx)
	if err != nil {
		return nil, err
	}
	// Building to the same place each time saves the link when nothing has changed.
	dir, flags := filepath.Join(root, "bin/testbed"), []string(nil)
	if race := os.Getenv("RACE"); race == "1" || race == "server" {
		dir, flags = dir+"-race", []string{"-race"}
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return nil, err
	}
	lock, err := lockPath(dir, unix.LOCK_EX)
	if err != nil {
		return nil, err
	}
	defer lock.Close()
	binary := filepath.Join(dir, "criserver")
	build := exec.CommandContext(ctx, "go", slices.Concat([]string{"build", "-o", binary}, flags, []string{"./cmd/criserver"})...)
	build.Dir = root
	if flags == nil {
		build.Env = append(os.Environ(), "CGO_ENABLED=0") // As it ships. The race detector needs cgo.
	}
	if _, err := output(build); err != nil {
		return nil, err
	}
	return os.ReadFile(binary)
}

// output runs a set-up command, whose complaints go straight to the user.
func output(cmd *exec.Cmd) (string, error) {
	cmd.Stderr = os.Stderr
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%s: %w", cmd, err)
	}
	return strings.TrimSpace(string(out)), nil
}
