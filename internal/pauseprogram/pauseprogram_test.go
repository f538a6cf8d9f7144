package pauseprogram

import (
	"debug/elf"
	"encoding/binary"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// executable returns an ELF file with one segment, followed by text.
func executable(t *testing.T, machine elf.Machine, segment elf.ProgType, text string) []byte {
	t.Helper()
	header := elf.Header64{Type: uint16(elf.ET_EXEC), Machine: uint16(machine), Version: uint32(elf.EV_CURRENT), Phnum: 1}
	copy(header.Ident[:], append([]byte(elf.ELFMAG), byte(elf.ELFCLASS64), byte(elf.ELFDATA2LSB), byte(elf.EV_CURRENT)))
	header.Phoff, header.Phentsize = uint64(binary.Size(header)), uint16(binary.Size(elf.Prog64{}))
	file, err := binary.Append(nil, binary.LittleEndian, header)
	require.NoError(t, err)
	file, err = binary.Append(file, binary.LittleEndian, elf.Prog64{Type: uint32(segment)})
	require.NoError(t, err)
	return append(file, text...)
}

func TestKnown(t *testing.T) {
	const (
		kubernetes = "Shutting down, got signal\x00Warning: pause should be the first process\n\x00"
		catatonit  = "catatonit\x00  -P              Run in pause mode (no program is run and quit on SIGINT).\n\x00"
	)
	native, listed := machines[runtime.GOARCH]
	static := func(text string) []byte { return executable(t, native, elf.PT_LOAD, text) }
	for name, c := range map[string]struct {
		command string
		content []byte
		known   bool
	}{
		"Kubernetes' pause":           {"/pause", static(kubernetes), listed},
		"at another path":             {"/usr/bin/pod", static(kubernetes), listed},
		"catatonit as a pause":        {"/catatonit -P", static(catatonit), listed},
		"catatonit with a child":      {"/catatonit -P /agent", static(catatonit), false},
		"catatonit with no arguments": {"/pause", static(catatonit), false},
		"a path that needs a search":  {"pause", static(kubernetes), false},
		"no command":                  {"", static(kubernetes), false},
		"another program":             {"/pause", static("Shutting down, got signal"), false},
		"a larger program":            {"/pause", static(kubernetes + strings.Repeat("x", MaxBytes)), false},
		"linked dynamically":          {"/pause", executable(t, native, elf.PT_INTERP, kubernetes), false},
		"another architecture":        {"/pause", executable(t, elf.EM_386, elf.PT_LOAD, kubernetes), false},
		"a script":                    {"/pause", []byte("#!/bin/sh\n# " + kubernetes), false},
		"no file":                     {"/pause", nil, false},
	} {
		assert.Equal(t, c.known, Known(strings.Fields(c.command), c.content), name)
	}
}
