// Package pauseprogram recognises the usual pause programs, and has a seccomp profile that is enough for them.
//
// A program is known by its file. An image's name proves nothing, since anyone can tag another program
// with it. A list of digests would miss each new release, and every vendor's build of the same source.
//
// The check is not meant to withstand a forgery. A program that passes it only gets a stricter profile.
package pauseprogram

import (
	"bytes"
	"debug/elf"
	"path"
	"runtime"
	"slices"
)

// MaxBytes is the size of the largest file that is known. The real ones are under 1 MiB, and a larger
// one that has their messages must do other things too.
const MaxBytes = 2 << 20

// A program is known by the messages that its file holds, if it is run with these arguments.
type program struct {
	arguments []string
	messages  []string
}

var programs = []program{
	// Kubernetes' build/pause/linux/pause.c.
	{messages: []string{"Shutting down, got signal", "Warning: pause should be the first process"}},
	// catatonit, which is Podman's pause. With other arguments it runs another program.
	{arguments: []string{"-P"}, messages: []string{"catatonit", "Run in pause mode"}},
}

// machines has the architectures whose system calls the profile lists.
var machines = map[string]elf.Machine{"amd64": elf.EM_X86_64, "arm64": elf.EM_AARCH64}

// Path returns the file that Known needs to see, or "" if the command cannot be a known one.
func Path(command []string) string {
	if len(command) == 0 || !path.IsAbs(command[0]) {
		return ""
	}
	if !slices.ContainsFunc(programs, func(p program) bool { return slices.Equal(command[1:], p.arguments) }) {
		return ""
	}
	return command[0]
}

// Known reports whether Seccomp is enough for a command, whose program has this content.
func Known(command []string, content []byte) bool {
	if Path(command) == "" || len(content) > MaxBytes || !isNativeAndStatic(content) {
		return false
	}
	absent := func(message string) bool { return !bytes.Contains(content, []byte(message)) }
	return slices.ContainsFunc(programs, func(p program) bool {
		return slices.Equal(command[1:], p.arguments) && !slices.ContainsFunc(p.messages, absent)
	})
}

// isNativeAndStatic rules out a program that loads other code, and one of another architecture, which
// the filter would kill at its first system call.
func isNativeAndStatic(content []byte) bool {
	file, err := elf.NewFile(bytes.NewReader(content))
	machine, listed := machines[runtime.GOARCH]
	if err != nil || !listed || file.Machine != machine || file.Class != elf.ELFCLASS64 {
		return false
	}
	return !slices.ContainsFunc(file.Progs, func(segment *elf.Prog) bool { return segment.Type == elf.PT_INTERP })
}
