package cgroup

import (
	"bytes"
	"strconv"
)

// Device is a block device's number.
type Device struct{ Major, Minor uint32 }

// DeviceIO is a group's traffic with one block device.
type DeviceIO struct{ ReadBytes, WriteBytes, Reads, Writes uint64 }

// IO reads the group's traffic with each device that the kernel has accounted any to.
func (g Group) IO() map[Device]DeviceIO {
	traffic := map[Device]DeviceIO{}
	if g.unified() {
		_ = g.read("io", "io.stat", func(text []byte) { parseIOStat(text, traffic) })
		return traffic
	}
	_ = g.read("blkio", "blkio.throttle.io_service_bytes_recursive", func(text []byte) { parseBlkio(text, traffic, true) })
	_ = g.read("blkio", "blkio.throttle.io_serviced_recursive", func(text []byte) { parseBlkio(text, traffic, false) })
	return traffic
}

// parseIOStat reads lines such as "8:0 rbytes=1 wbytes=2 rios=3 wios=4".
func parseIOStat(text []byte, traffic map[Device]DeviceIO) {
	for line := range bytes.Lines(text) {
		device, rest, ok := cutDevice(line)
		if !ok {
			continue
		}
		var io DeviceIO
		for pair := range bytes.FieldsSeq(rest) {
			switch key, value, _ := bytes.Cut(pair, []byte("=")); string(key) {
			case "rbytes":
				io.ReadBytes = parseNumber(value)
			case "wbytes":
				io.WriteBytes = parseNumber(value)
			case "rios":
				io.Reads = parseNumber(value)
			case "wios":
				io.Writes = parseNumber(value)
			}
		}
		traffic[device] = io
	}
}

// parseBlkio reads lines such as "8:0 Read 1", which count either bytes or operations.
func parseBlkio(text []byte, traffic map[Device]DeviceIO, inBytes bool) {
	for line := range bytes.Lines(text) {
		device, rest, ok := cutDevice(line)
		if !ok {
			continue
		}
		io := traffic[device]
		read, written := &io.Reads, &io.Writes
		if inBytes {
			read, written = &io.ReadBytes, &io.WriteBytes
		}
		parseFields(rest, []field{{"Read", read}, {"Write", written}})
		traffic[device] = io
	}
}

func cutDevice(line []byte) (device Device, rest []byte, ok bool) {
	number, rest, _ := bytes.Cut(line, []byte(" "))
	first, second, _ := bytes.Cut(number, []byte(":"))
	major, majorErr := strconv.ParseUint(string(first), 10, 32)
	minor, minorErr := strconv.ParseUint(string(second), 10, 32)
	return Device{uint32(major), uint32(minor)}, rest, majorErr == nil && minorErr == nil
}
