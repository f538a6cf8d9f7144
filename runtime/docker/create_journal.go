package docker

import (
	"os"
	"path/filepath"
	"strconv"
	"time"
)

// createJournal is a directory with an empty file for each create that Docker has not answered, named
// by its time in Unix nanoseconds. That time is all that ties a half-made layer to us: Docker tells
// the ID only in its answer. It is stored state. The empty journal keeps nothing.
type createJournal string

// begin does not fail: on a full disk the create is only not journalled.
func (j createJournal) begin() time.Time {
	began := time.Now()
	if j != "" && os.MkdirAll(string(j), 0o700) == nil {
		_ = os.WriteFile(j.entry(began), nil, 0o600)
	}
	return began
}

func (j createJournal) settle(began time.Time) {
	if j != "" {
		_ = os.Remove(j.entry(began))
	}
}

func (j createJournal) entry(began time.Time) string {
	return filepath.Join(string(j), strconv.FormatInt(began.UnixNano(), 10))
}

// unanswered returns when each such create began.
func (j createJournal) unanswered() []time.Time {
	entries, _ := os.ReadDir(string(j)) // It is absent until the first create.
	var times []time.Time
	for _, entry := range entries {
		if nanos, err := strconv.ParseInt(entry.Name(), 10, 64); err == nil {
			times = append(times, time.Unix(0, nanos))
		}
	}
	return times
}
