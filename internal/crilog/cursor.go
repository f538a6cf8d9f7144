package crilog

import (
	"bytes"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"hash/fnv"
	"os"

	"golang.org/x/sys/unix"
)

// cursorHeader begins a cursor file, and ends in the format's version. A cursor in little-endian
// order follows, then the CRC-32 of both. This is stored state: a change needs a new version.
const cursorHeader = "crilog\x00\x01"

// cursor ties the log to the spool. It may be stale, since the records that the log has gained
// since it was saved say how much further the spool was read.
type cursor struct {
	Current checkpoint
	// Rotated is where the previous log file ended. If we die before kubelet hears that a reopen worked, it
	// renames that file back over the new one (rotateLatestLog in Kubernetes' pkg/kubelet/logs/container_log_manager.go).
	Rotated checkpoint
}

// checkpoint says that the first LogSize bytes of Log end with the spool's content before At.
type checkpoint struct {
	Log     fileID
	LogSize int64
	At      position
}

// position is a place in a spool.
type position struct {
	// In a json-file spool it is Skip records after Offset in File.
	File   fileID
	Offset int64
	Skip   int64
	// In a plain spool it is an offset in each stream.
	Streams [2]int64
}

// skip moves over one record that is already in the log. It updates the fields of both kinds of spool,
// and each kind reads only its own.
func (p *position) skip(r record) {
	p.Skip++
	p.Streams[r.stream] += int64(len(r.content))
	if !r.partial {
		p.Streams[r.stream]++
	}
}

// fileID recognises a file under any name. An inode number alone would not: a rotation deletes one
// file and creates another, which usually gets the same number.
type fileID struct{ Inode, Generation uint64 }

// identify takes the generation from the file handle, which holds the inode's generation number, or else from the birth time.
func identify(file *os.File) (fileID, error) {
	fd := int(file.Fd())
	var stat unix.Statx_t
	if err := unix.Statx(fd, "", unix.AT_EMPTY_PATH, unix.STATX_INO|unix.STATX_BTIME, &stat); err != nil {
		return fileID{}, &os.PathError{Op: "statx", Path: file.Name(), Err: err}
	}
	id := fileID{Inode: stat.Ino, Generation: uint64(nanos(stat.Btime))}
	if handle, _, err := unix.NameToHandleAt(fd, "", unix.AT_EMPTY_PATH); err == nil {
		sum := fnv.New64a()
		_, _ = sum.Write(handle.Bytes())
		id.Generation = sum.Sum64()
	}
	return id, nil
}

func nanos(t unix.StatxTimestamp) int64 { return t.Sec*1e9 + int64(t.Nsec) }

func (c cursor) encode() []byte {
	data, _ := binary.Append([]byte(cursorHeader), binary.LittleEndian, c)
	return binary.LittleEndian.AppendUint32(data, crc32.ChecksumIEEE(data))
}

func decodeCursor(data []byte) (cursor, bool) {
	var c cursor
	_, err := binary.Decode(bytes.TrimPrefix(data, []byte(cursorHeader)), binary.LittleEndian, &c)
	if err != nil || !bytes.HasPrefix(data, c.encode()) || !c.Current.valid() || !c.Rotated.valid() {
		return cursor{}, false
	}
	return c, true
}

func (c checkpoint) valid() bool {
	return min(c.LogSize, c.At.Offset, c.At.Skip, c.At.Streams[stdout], c.At.Streams[stderr]) >= 0
}

func loadCursor(name string) (cursor, bool) {
	data, _ := os.ReadFile(name)
	return decodeCursor(data)
}

// save overwrites the file in place. One small write cannot be torn by our death, and unlike a
// rename it needs no free space.
func (c cursor) save(name string) error {
	file, err := os.OpenFile(name, os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	_, err = file.Write(c.encode())
	return errors.Join(err, file.Close())
}
