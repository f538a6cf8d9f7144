package testbed

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// launch says how to start a program.
type launch struct {
	command []string
	// path replaces PATH, for the program and its children.
	path string
	// files are written first.
	files map[string]string
	// unit is a systemd unit to start instead of all that.
	unit string
}

// program is a long-running process that can be started again and again.
type program struct {
	name    string
	answers func(context.Context) error

	mu     sync.Mutex
	launch launch
	child  *os.Process
	exited chan struct{}
	frozen bool
	// exitCode is that of the last child to exit.
	exitCode int
}

func newProgram(name string, answers func(context.Context) error) *program {
	p := &program{name: name, answers: answers}
	followLog(p)
	return p
}

func (p *program) currentLaunch() launch {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.launch
}

// pid is 0 when the program is not running.
func (p *program) pid() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.launch.unit != "" {
		out, _ := systemctl("show", "--value", "--property=MainPID", p.launch.unit+".service")
		pid, _ := strconv.Atoi(out)
		return pid
	}
	if p.child == nil {
		return 0
	}
	select {
	case <-p.exited:
		return 0
	default:
		return p.child.Pid
	}
}

// serving reports whether the program runs and is not frozen.
func (p *program) serving() bool {
	pid := p.pid()
	p.mu.Lock()
	defer p.mu.Unlock()
	return pid != 0 && !p.frozen
}

func (p *program) signal(signal syscall.Signal) error {
	pid := p.pid()
	if pid == 0 {
		return fmt.Errorf("%s is not running", p.name)
	}
	if signal == unix.SIGSTOP || signal == unix.SIGCONT {
		p.mu.Lock()
		p.frozen = signal == unix.SIGSTOP
		p.mu.Unlock()
	}
	return unix.Kill(pid, signal)
}

// start leaves the program running and answering, whatever state it was in.
func (p *program) start() error {
	if p.pid() != 0 {
		if err := p.signal(unix.SIGCONT); err != nil {
			return err
		}
	} else if err := p.spawn(); err != nil {
		return fmt.Errorf("start %s: %w", p.name, err)
	}
	return poll(func() error {
		ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
		defer cancel()
		err := p.answers(ctx)
		switch {
		case err == nil:
			return nil
		case p.pid() == 0:
			return finalError{fmt.Errorf("%s exited at start:\n%s", p.name, lastLines(p.log()))}
		default:
			return fmt.Errorf("%s does not answer: %w", p.name, err)
		}
	})
}

func (p *program) spawn() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.frozen = false
	if p.launch.unit != "" {
		_, _ = systemctl("reset-failed", p.launch.unit+".*") // forget the start-rate limit
		_, err := systemctl("start", p.launch.unit+".service")
		return err
	}
	for path, content := range p.launch.files {
		if err := writeFile(path, content); err != nil {
			return err
		}
	}
	log, err := os.OpenFile(p.logPath(), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
	if err != nil {
		return err
	}
	defer log.Close()
	// env looks the program up on the new PATH, and then becomes it.
	args := p.launch.command
	if p.launch.path != "" {
		args = append([]string{"PATH=" + p.launch.path}, args...)
	}
	cmd := exec.Command("env", args...)
	cmd.Dir = "/"
	cmd.Stdout, cmd.Stderr = log, log
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if err := cmd.Start(); err != nil {
		return err
	}
	exited := make(chan struct{})
	p.child, p.exited = cmd.Process, exited
	go func() {
		code, _ := exitCode(cmd.Wait())
		p.mu.Lock()
		defer p.mu.Unlock()
		p.exitCode = code
		close(exited)
	}()
	return nil
}

func (p *program) stop() error { return p.end(unix.SIGTERM) }

// end sends the signal and waits for the program to exit.
func (p *program) end(signal syscall.Signal) error {
	if p.pid() != 0 {
		// Either can fail only because the program has already gone.
		_ = p.signal(signal)
		_ = p.signal(unix.SIGCONT)
	}
	if unit := p.currentLaunch().unit; unit != "" {
		// The pattern takes in the socket unit, which would start the service again.
		_, err := systemctl("stop", unit+".*")
		return err
	}
	err := poll(func() error {
		if p.pid() != 0 {
			return fmt.Errorf("%s outlived %s", p.name, unix.SignalName(signal))
		}
		return nil
	})
	if err != nil {
		return errors.Join(err, p.signal(unix.SIGKILL))
	}
	return nil
}

func (p *program) restartAs(next launch) error {
	if err := p.stop(); err != nil {
		return err
	}
	if next.unit != "" {
		// It may have been running since before the testbed's certificate was trusted.
		if _, err := systemctl("stop", next.unit+".*"); err != nil {
			return err
		}
	}
	p.mu.Lock()
	p.launch = next
	p.mu.Unlock()
	return p.start()
}

func (p *program) logPath() string { return filepath.Join(logDir, p.name+".log") }

func (p *program) log() string {
	if unit := p.currentLaunch().unit; unit != "" {
		text, _ := output(exec.Command("journalctl", "--boot", "--output=cat", "--unit", unit))
		return text
	}
	text, _ := os.ReadFile(p.logPath())
	return string(text)
}

func systemctl(args ...string) (string, error) {
	return output(exec.Command("systemctl", args...))
}
