package cgroup

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strconv"
	"sync"

	"golang.org/x/sys/unix"
)

var buffers = sync.Pool{New: func() any { return new([8192]byte) }}

// read passes a file's text to parse, which must not keep it. It bypasses package os, which would
// add each file to the poller and so double the cost of a stats call.
func (g Group) read(controller, file string, parse func(text []byte)) error {
	dir := g.Dir(controller)
	if dir == "" {
		return fmt.Errorf("read %s: no %s cgroup: %w", file, controller, fs.ErrNotExist)
	}
	return readFile(dir+"/"+file, parse)
}

func readFile(name string, parse func(text []byte)) error {
	fd, err := unix.Open(name, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return &fs.PathError{Op: "open", Path: name, Err: err}
	}
	defer func() { _ = unix.Close(fd) }()
	buffer, _ := buffers.Get().(*[8192]byte)
	defer buffers.Put(buffer)
	text := buffer[:0]
	for {
		text = slices.Grow(text, 1)
		n, err := unix.Read(fd, text[len(text):cap(text)])
		switch {
		case errors.Is(err, unix.EINTR):
		case err != nil:
			return &fs.PathError{Op: "read", Path: name, Err: err}
		case n == 0:
			parse(text)
			return nil
		default:
			text = text[:len(text)+n]
		}
	}
}

func (g Group) number(controller, file string) (value uint64, err error) {
	err = g.read(controller, file, func(text []byte) { value = parseNumber(text) })
	return value, err
}

// optional reads a number that not every kernel has, and that is then zero.
func (g Group) optional(controller, file string) uint64 {
	value, _ := g.number(controller, file)
	return value
}

func (g Group) limit(controller, file string) Limit {
	limit := Unlimited
	_ = g.read(controller, file, func(text []byte) { limit = parseLimit(text) })
	return limit
}

// field is a key to look for in a file of "key value" lines, and where its value goes.
type field struct {
	key   string
	value *uint64
}

func (g Group) fields(controller, file string, wanted ...field) error {
	return g.read(controller, file, func(text []byte) { parseFields(text, wanted) })
}

func parseFields(text []byte, wanted []field) {
	for line := range bytes.Lines(text) {
		key, value, _ := bytes.Cut(line, []byte(" "))
		for _, want := range wanted {
			if string(key) == want.key {
				*want.value = parseNumber(value)
			}
		}
	}
}

// parseNumber returns zero for what is no number, such as a counter that has briefly gone negative.
func parseNumber(text []byte) uint64 {
	value, err := strconv.ParseUint(string(bytes.TrimSpace(text)), 10, 64)
	if err != nil {
		return 0
	}
	return value
}

// Limit is a ceiling on a resource.
type Limit uint64

// Unlimited is above every real limit. cgroup v1 shows no limit as a number just under 2^63.
const Unlimited Limit = 1 << 62

func parseLimit(text []byte) Limit {
	value, err := strconv.ParseUint(string(bytes.TrimSpace(text)), 10, 64)
	if err != nil {
		return Unlimited
	}
	return min(Limit(value), Unlimited)
}

// Left returns how much of the limit is unused, and whether there is a limit.
func (l Limit) Left(used uint64) (uint64, bool) {
	return uint64(l) - min(used, uint64(l)), l != Unlimited
}

// OrZero returns the limit, or zero for none.
func (l Limit) OrZero() uint64 {
	if l == Unlimited {
		return 0
	}
	return uint64(l)
}
