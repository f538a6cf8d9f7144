package fake

import (
	"fmt"
	"io"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/criserver/criserver/internal/backend"
)

// A process runs `sh -c SCRIPT`, or /pause. No other program exists. A script is a list of these
// statements, separated by semicolons, so that a test can give a real shell the same one:
//
//	echo TEXT    echo TEXT >&2    sleep SECONDS    sleep SECONDS & wait    exit CODE    trap 'exit CODE' TERM
type process struct {
	statements []string
	killed     chan struct{}
	kill       func()
}

const pauseProgram = "/pause"

func runnable(args []string) bool {
	return args[0] == pauseProgram || len(args) == 3 && args[0] == "sh" && args[1] == "-c"
}

// notFound is what runc says.
func notFound(args []string) string {
	return fmt.Sprintf("exec: %q: executable file not found in $PATH", args[0])
}

func newProcess(args []string) *process {
	script := "trap 'exit 0' TERM; sleep 1000000"
	if args[0] != pauseProgram {
		script = args[2]
	}
	p := &process{killed: make(chan struct{})}
	p.kill = sync.OnceFunc(func() { close(p.killed) })
	for statement := range strings.SplitSeq(script, ";") {
		p.statements = append(p.statements, strings.TrimSpace(statement))
	}
	return p
}

// trap returns the code with which a signal makes the script exit.
func (p *process) trap(signal syscall.Signal) (code int32, trapped bool) {
	_, err := fmt.Sscanf(p.statements[0], "trap 'exit %d' TERM", &code)
	return code, err == nil && signal == syscall.SIGTERM
}

func (p *process) run(stdout, stderr io.Writer) (code int32) {
	for _, statement := range p.statements {
		verb, rest, _ := strings.Cut(statement, " ")
		number, _ := strconv.ParseFloat(strings.TrimSuffix(rest, " & wait"), 64)
		switch text, toStderr := strings.CutSuffix(rest, " >&2"); {
		case verb == "echo" && toStderr:
			writeLine(stderr, text)
		case verb == "echo":
			writeLine(stdout, text)
		case verb == "exit":
			return int32(number)
		case verb == "sleep":
			select {
			case <-time.After(time.Duration(number * float64(time.Second))):
			case <-p.killed:
				return backend.KilledCode
			}
		case verb != "trap":
			panic("the fake shell does not know " + statement)
		}
	}
	return 0
}

func writeLine(to io.Writer, text string) {
	if to != nil {
		_, _ = io.WriteString(to, text+"\n")
	}
}
