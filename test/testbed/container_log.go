package testbed

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// LogRecord is one line of a CRI log file.
type LogRecord struct {
	Time time.Time
	// Stream is "stdout" or "stderr".
	Stream  string
	Partial bool
	Text    string
}

// ReadLog parses CRI log files, in order. It leaves out a last line that is still being written.
func ReadLog(t testing.TB, paths ...string) []LogRecord {
	t.Helper()
	var records []LogRecord
	for _, path := range paths {
		text, err := os.ReadFile(path)
		require.NoError(t, err)
		for line := range strings.Lines(string(text)) {
			if line, whole := strings.CutSuffix(line, "\n"); whole {
				record, err := parseLogRecord(line)
				if err != nil {
					t.Fatalf("%s: %v", path, err)
				}
				records = append(records, record)
			}
		}
	}
	return records
}

func parseLogRecord(line string) (LogRecord, error) {
	fields := strings.SplitN(line, " ", 4)
	if len(fields) != 4 || (fields[1] != "stdout" && fields[1] != "stderr") || (fields[2] != "P" && fields[2] != "F") {
		return LogRecord{}, fmt.Errorf("not a CRI log line: %.200q", line)
	}
	when, err := time.Parse(time.RFC3339Nano, fields[0])
	return LogRecord{Time: when, Stream: fields[1], Partial: fields[2] == "P", Text: fields[3]}, err
}

// JoinLog rebuilds what the container wrote to one stream.
func JoinLog(records []LogRecord, stream string) string {
	var text strings.Builder
	for _, record := range records {
		if record.Stream == stream {
			text.WriteString(record.Text)
			if !record.Partial {
				text.WriteByte('\n')
			}
		}
	}
	return text.String()
}

// LogPath is where the container was asked to log.
func (c *Container) LogPath() string {
	return filepath.Join(c.Pod.Config.GetLogDirectory(), c.Config.GetLogPath())
}

// Log parses the container's log file.
func (c *Container) Log() []LogRecord {
	c.client.t.Helper()
	return ReadLog(c.client.t, c.LogPath())
}

// Output is what the container's log holds so far.
func (c *Container) Output() (stdout, stderr string) {
	c.client.t.Helper()
	records := c.Log()
	return JoinLog(records, "stdout"), JoinLog(records, "stderr")
}

// WaitOutput waits until either stream of the log contains the text.
func (c *Container) WaitOutput(text string) {
	c.client.t.Helper()
	Eventually(c.client.t, fmt.Sprintf("%q in the log", text), func() error {
		if _, err := os.Stat(c.LogPath()); err != nil {
			return err
		}
		if stdout, stderr := c.Output(); !strings.Contains(stdout, text) && !strings.Contains(stderr, text) {
			return fmt.Errorf("it ends with:\n%s%s", lastLines(stdout), lastLines(stderr))
		}
		return nil
	})
}
