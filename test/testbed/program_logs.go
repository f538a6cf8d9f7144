package testbed

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync"
)

const (
	logDir    = "/var/log"
	tailLines = 30
	tailWidth = 600
)

// crashReport matches what the Go runtime prints for a race or a panic, recovered ones with a stack included.
var crashReport = regexp.MustCompile(`(?m)WARNING: DATA RACE|^panic: |^fatal error: |goroutine \d+ \[running`)

var followed struct {
	sync.Mutex
	programs []*program
}

func followLog(p *program) {
	followed.Lock()
	defer followed.Unlock()
	// Programs of one name share a log.
	if !slices.ContainsFunc(followed.programs, func(other *program) bool { return other.name == p.name }) {
		followed.programs = append(followed.programs, p)
	}
}

func followedPrograms() []*program {
	followed.Lock()
	defer followed.Unlock()
	return slices.Clone(followed.programs)
}

// logOffsets notes how long each log file is now.
func logOffsets() map[*program]int {
	offsets := map[*program]int{}
	for _, p := range followedPrograms() {
		if info, err := os.Stat(p.logPath()); err == nil {
			offsets[p] = int(info.Size())
		}
	}
	return offsets
}

// logTails returns the end of what each program has logged since the offsets.
func logTails(offsets map[*program]int) string {
	var tails strings.Builder
	for _, p := range followedPrograms() {
		log := p.log()
		if log = log[min(offsets[p], len(log)):]; log != "" {
			fmt.Fprintf(&tails, "\n----- %s -----\n%s", p.name, lastLines(log))
		}
	}
	return tails.String()
}

func lastLines(text string) string {
	lines := slices.Collect(strings.Lines(text))
	var tail strings.Builder
	for _, line := range lines[max(0, len(lines)-tailLines):] {
		fmt.Fprintf(&tail, "%.*s\n", tailWidth, strings.TrimSuffix(line, "\n"))
	}
	return tail.String()
}

func findServerCrashes() error {
	const excerpt = 8 << 10
	var crashes []error
	for _, p := range followedPrograms() {
		if !strings.HasPrefix(p.name, serverName) {
			continue
		}
		log := p.log()
		if at := crashReport.FindStringIndex(log); at != nil {
			start := strings.LastIndexByte(log[:at[0]], '\n') + 1
			crashes = append(crashes, fmt.Errorf("%s logged a race or a panic:\n%s", p.name, log[start:min(len(log), at[0]+excerpt)]))
		}
	}
	return errors.Join(crashes...)
}
