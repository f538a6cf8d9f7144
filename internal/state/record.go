package state

import (
	"bytes"
	"errors"
	"fmt"
	"hash/crc32"

	"google.golang.org/protobuf/proto"
)

// Format is the version of the records that this release writes.
const Format = 1

// A record is one header line, "criserver FORMAT CRC32", and then a protobuf message.
const headerLayout = "criserver %d %08x\n"

// ErrNewerFormat marks a record that a later release wrote.
var ErrNewerFormat = errors.New("a newer criserver wrote it: run that version, or remove its pods with it first")

var errDamaged = errors.New("the record is damaged")

func encode(record proto.Message) ([]byte, error) {
	body, err := proto.Marshal(record)
	if err != nil {
		return nil, err
	}
	return append(fmt.Appendf(nil, headerLayout, Format, crc32.ChecksumIEEE(body)), body...), nil
}

func decode(data []byte, record proto.Message) error {
	header, body, _ := bytes.Cut(data, []byte("\n"))
	// Only the format is read first, because a newer one may lay out the rest differently.
	var format int
	if _, err := fmt.Sscanf(string(header), "criserver %d", &format); err != nil {
		return errDamaged
	}
	if format > Format {
		return fmt.Errorf("format %d, and this release reads up to %d: %w", format, Format, ErrNewerFormat)
	}
	if !bytes.HasPrefix(data, fmt.Appendf(nil, headerLayout, Format, crc32.ChecksumIEEE(body))) {
		return errDamaged
	}
	if err := proto.Unmarshal(body, record); err != nil {
		return fmt.Errorf("%w: %w", errDamaged, err)
	}
	return nil
}
