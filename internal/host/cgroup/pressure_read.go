package cgroup

import (
	"bytes"
	"strconv"
)

// Pressure says for how long some, or all, of a group's tasks waited for a resource.
type Pressure struct{ Some, Full Stall }

// Stall is a total wait, and the percentage of the last 10, 60 and 300 seconds spent waiting.
type Stall struct {
	TotalNanos           uint64
	Avg10, Avg60, Avg300 float64
}

// Pressure reads the stalls on "cpu", "memory" or "io". It returns nil where the kernel keeps none.
func (g Group) Pressure(resource string) *Pressure {
	if !g.unified() {
		return nil
	}
	var pressure *Pressure
	_ = g.read(resource, resource+".pressure", func(text []byte) { pressure = parsePressure(text) })
	return pressure
}

func parsePressure(text []byte) *Pressure {
	var pressure Pressure
	for line := range bytes.Lines(text) {
		switch kind, rest, _ := bytes.Cut(line, []byte(" ")); string(kind) {
		case "some":
			pressure.Some = parseStall(rest)
		case "full":
			pressure.Full = parseStall(rest)
		}
	}
	return &pressure
}

func parseStall(text []byte) Stall {
	var stall Stall
	for pair := range bytes.FieldsSeq(text) {
		switch key, value, _ := bytes.Cut(pair, []byte("=")); string(key) {
		case "avg10":
			stall.Avg10 = parsePercentage(value)
		case "avg60":
			stall.Avg60 = parsePercentage(value)
		case "avg300":
			stall.Avg300 = parsePercentage(value)
		case "total":
			stall.TotalNanos = parseNumber(value) * nanosPerMicro
		}
	}
	return stall
}

// parsePercentage never returns NaN or an infinity, which kubelet could not put in its JSON summary.
func parsePercentage(text []byte) float64 {
	if value, err := strconv.ParseFloat(string(text), 64); err == nil && value >= 0 {
		return min(value, 100)
	}
	return 0
}
