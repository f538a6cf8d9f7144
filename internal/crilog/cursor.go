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

// cursorHeader begins a cursor file. A cursor in little-endian order follows, whose first byte is the
// format's version, then the CRC-32 of both. This is stored state: a change needs a new version.
const cursorHeader = "crilog\x00"

// The versions. They differ only for a json-file spool, in which the first counts records and the second bytes.
const (
	countsRecords = 1
	countsBytes   = 2
)

// cursor ties the log to the spool. It may be stale, since the records that the log has gained
// since it was saved say how much further the spool was read.
type cursor struct {
	Version byte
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
	// In a json-file spool it is Offset in File. Skip more records are logged, which only a cursor of version 1 can say.
	File   fileID
	Offset int64
	Skip   int64
	// In a plain spool these are the offsets in each stream. In a json-file spool they are how many bytes of each
	// stream the log is ahead of that place. Below zero, so many are still to be logged from before it.
	Streams [2]int64
}

// skip moves over one record that is already in the log.
func (p *position) skip(r record) { p.Streams[r.stream] += r.size() }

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
	if err != nil || !bytes.HasPrefix(data, c.encode()) || !c.Current.valid(c.Version) || !c.Rotated.valid(c.Version) {
		return cursor{}, false
	}
	return c, true
}

func (c checkpoint) valid(version byte) bool {
	least, known := map[byte]int64{countsRecords: 0, countsBytes: -LineCeiling}[version]
	return known && min(c.LogSize, c.At.Offset, c.At.Skip) >= 0 && min(c.At.Streams[stdout], c.At.Streams[stderr]) >= least
}

// loadCursor reads the cursor of a spool that takes this version.
func loadCursor(name string, version byte) (cursor, bool) {
	data, _ := os.ReadFile(name)
	c, known := decodeCursor(data)
	if c.Version != version {
		// Version 1 has numbers here that mean nothing in a json-file spool.
		c.Current.At.Streams, c.Rotated.At.Streams = [2]int64{}, [2]int64{}
	}
	return c, known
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
