package crilog

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"io/fs"
	"math"
	"os"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"
)

type spoolFile struct {
	file *os.File
	id   fileID
}

// spoolFiles are the open files of a json-file spool, oldest first.
type spoolFiles []spoolFile

// listSpool opens a spool's files. Docker may be renaming them, so it scans until two scans agree.
func listSpool(path string) (spoolFiles, error) {
	previous, err := scanSpool(path)
	for err == nil {
		var files spoolFiles
		files, err = scanSpool(path)
		previous.closeExcept(nil)
		if err == nil && slices.EqualFunc(files, previous, func(a, b spoolFile) bool { return a.id == b.id }) {
			return files, nil
		}
		previous = files
	}
	return nil, err
}

// scanSpool opens NAME, NAME.1, NAME.2 and so on. Docker renames each file to the next higher number (rotate in
// moby's daemon/logger/loggerutils/logfile.go), so a scan in that direction cannot miss one. A rotation
// under way leaves one number unused, so only two missing files in a row mark the end.
func scanSpool(path string) (spoolFiles, error) {
	var files spoolFiles
	for n, gap := 0, 0; gap < 2; n++ {
		name := path
		if n > 0 {
			name += "." + strconv.Itoa(n)
		}
		file, err := os.Open(name)
		if errors.Is(err, fs.ErrNotExist) {
			gap++
			continue
		}
		gap = 0
		if err == nil {
			files = append(files, spoolFile{file: file})
			files[len(files)-1].id, err = identify(file)
		}
		if err != nil {
			files.closeExcept(nil)
			return nil, err
		}
	}
	slices.Reverse(files)
	return files, nil
}

func (files spoolFiles) index(id fileID) int {
	return slices.IndexFunc(files, func(f spoolFile) bool { return f.id == id })
}

func (files spoolFiles) closeExcept(kept *os.File) {
	for _, f := range files {
		if f.file != kept {
			_ = f.file.Close()
		}
	}
}

func (f spoolFile) stat() unix.Statx_t {
	var stat unix.Statx_t
	_ = unix.Statx(int(f.file.Fd()), "", unix.AT_EMPTY_PATH, unix.STATX_BASIC_STATS|unix.STATX_BTIME, &stat)
	return stat
}

func (f spoolFile) size() int64 { return int64(f.stat().Size) }

// countOlder counts the files that were last written before this one was.
func (files spoolFiles) countOlder(file *os.File) (count int) {
	written := nanos(spoolFile{file: file}.stat().Mtime)
	for count < len(files) && nanos(files[count].stat().Mtime) < written {
		count++
	}
	return count
}

// lostSince estimates what Docker deleted after the file that we were reading. The rotation that
// deleted that one created a file, and each one created since then cost us a whole file.
func (files spoolFiles) lostSince(deleted *os.File) int64 {
	gone := spoolFile{file: deleted}.stat()
	var created int64
	for _, f := range files {
		if nanos(f.stat().Btime) >= nanos(gone.Ctime) {
			created++
		}
	}
	return max(created-1, 0) * int64(gone.Size)
}

// after finds the place that follows a line of our log, which its timestamp makes all but unique.
// It returns the zero position if the line is not in the spool.
func (files spoolFiles) after(logLine []byte, maxLine int) (found position, err error) {
	var b batch
	var at position
	lines, wanted := jsonLines{maxLine: maxLine}, slices.Concat([]byte("\n"), logLine, []byte("\n"))
	err = files.each(func(end position, r record, timestamp []byte) bool {
		at.File, at.Offset, b.out = end.File, end.Offset, append(b.out[:0], '\n')
		if lines.add(&b, &at, r, timestamp); bytes.HasSuffix(b.out, wanted) {
			found = at
		}
		return found == position{}
	})
	return found, err
}

// each visits every record, with the place that follows it, until visit returns false.
func (files spoolFiles) each(visit func(end position, r record, timestamp []byte) bool) error {
	b := takeBatch()
	defer b.release()
	for _, f := range files {
		at := position{File: f.id}
		lines := bufio.NewReaderSize(io.NewSectionReader(f.file, 0, math.MaxInt64), readSize)
		for {
			line, err := lines.ReadSlice('\n')
			at.Offset += int64(len(line))
			if errors.Is(err, io.EOF) {
				break
			}
			if err != nil && !errors.Is(err, bufio.ErrBufferFull) {
				return err
			}
			if r, timestamp, _, ok := b.parseJSONLine(line[:len(line)-1]); ok && !visit(at, r, timestamp) {
				return nil
			}
		}
	}
	return nil
}
