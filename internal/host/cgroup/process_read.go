package cgroup

import (
	"bytes"
	"io/fs"
	"os"
	"strconv"

	"golang.org/x/sys/unix"
)

// maxGroups bounds the search below a container that is free to make cgroups of its own.
const maxGroups = 1000

// Processes lists the processes in the group and those below it.
func (g Group) Processes() ([]int, error) {
	dirs := []string{g.Dir("memory")}
	if dirs[0] == "" {
		return nil, fs.ErrNotExist
	}
	var pids []int
	for i := 0; i < min(len(dirs), maxGroups); i++ {
		err := readFile(dirs[i]+"/cgroup.procs", func(text []byte) { pids = appendPIDs(pids, text) })
		if err != nil && i == 0 {
			return nil, err
		}
		dirs = appendChildren(dirs, dirs[i])
	}
	return pids, nil
}

func appendPIDs(pids []int, text []byte) []int {
	for word := range bytes.FieldsSeq(text) {
		if pid, err := strconv.Atoi(string(word)); err == nil && pid > 0 {
			pids = append(pids, pid)
		}
	}
	return pids
}

func appendChildren(dirs []string, dir string) []string {
	// A directory with no others in it has two links, which nearly always saves the listing.
	var stat unix.Stat_t
	if unix.Stat(dir, &stat) != nil || stat.Nlink == 2 {
		return dirs
	}
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		if entry.IsDir() {
			dirs = append(dirs, dir+"/"+entry.Name())
		}
	}
	return dirs
}

// Threads returns how many threads the group has, and may have.
func (g Group) Threads() (uint64, Limit) {
	return g.optional("pids", "pids.current"), g.limit("pids", "pids.max")
}
