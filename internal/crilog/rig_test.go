package crilog

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

const patience = 30 * time.Second

// rig is a container's directories, and a stand-in for the daemon that writes its spool.
type rig struct {
	t                       testing.TB
	source                  Source
	logDir, log, cursorFile string
	written, lost           atomic.Int64
	sent                    [2]bytes.Buffer
	maxSize, maxFiles       int
	clock                   time.Time
	pending                 [2]string
	rotatedLogs             []string
	// maxLine is the setting of the next run, and longestLine the highest that any run has had.
	maxLine, longestLine int
	// records is reused by each print, because large allocations are slow under the race detector.
	records bytes.Buffer
}

func eachSpool(t *testing.T, test func(*testing.T, *rig)) {
	for _, kind := range []string{"plain", "json"} {
		t.Run(kind, func(t *testing.T) { test(t, newRig(t, kind)) })
	}
}

func newRig(t testing.TB, kind string) *rig {
	spoolDir := t.TempDir()
	r := &rig{
		t: t, cursorFile: filepath.Join(t.TempDir(), "cursor"), maxSize: 1 << 30, maxFiles: 1000,
		maxLine: DefaultMaxLine, longestLine: DefaultMaxLine,
		clock:  time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC),
		source: Source{Stdout: filepath.Join(spoolDir, "stdout"), Stderr: filepath.Join(spoolDir, "stderr")},
	}
	if kind == "json" {
		r.source = Source{JSONFile: filepath.Join(spoolDir, "c-json.log")}
	}
	r.setLogDir(t.TempDir())
	return r
}

func (r *rig) setLogDir(dir string) { r.logDir, r.log = dir, filepath.Join(dir, "app", "0.log") }

func (r *rig) setMaxLine(size int) { r.maxLine, r.longestLine = size, max(r.longestLine, size) }

func (r *rig) counters() Counters {
	return Counters{Written: func(n int) { r.written.Add(int64(n)) }, Lost: func(n int) { r.lost.Add(int64(n)) }}
}

func (r *rig) manager() *Manager {
	m, err := NewManager(r.counters(), int64(r.maxLine))
	require.NoError(r.t, err)
	m.retryDelay = 50 * time.Millisecond
	r.t.Cleanup(func() { require.NoError(r.t, m.Close()) })
	return m
}

func (r *rig) follow() *Follower { return r.followWith(r.manager()) }

// followSavingOften is for a test that waits for the timer that saves the cursor.
func (r *rig) followSavingOften() *Follower {
	m := r.manager()
	m.saveDelay = 200 * time.Millisecond
	return r.followWith(m)
}

func (r *rig) followWith(m *Manager) *Follower {
	f, err := m.Follow(r.source, r.logDir, "app/0.log", r.cursorFile)
	require.NoError(r.t, err)
	return f
}

// transcoder starts a run whose every step the test controls.
func (r *rig) transcoder() *transcoder {
	t := &transcoder{
		counters: r.counters(), spool: r.source.open(&order{catchUp: func() {}}, r.maxLine), name: logName{r.logDir, "app/0.log"},
		cursorFile: r.cursorFile, trimLimit: func(at position) position { return at },
	}
	require.NoError(r.t, t.open())
	return t
}

func (r *rig) drain(t *transcoder, final bool) {
	for more := true; more; {
		var err error
		more, err = t.step(final)
		require.NoError(r.t, err)
	}
}

func (r *rig) append(path string, data []byte) {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	require.NoError(r.t, err)
	_, err = file.Write(data)
	require.NoError(r.t, err)
	require.NoError(r.t, file.Close())
}

// print is the container writing to a stream.
func (r *rig) print(stream int, text string) {
	r.sent[stream].WriteString(text)
	if r.source.JSONFile == "" {
		r.append([2]string{r.source.Stdout, r.source.Stderr}[stream], r.sent[stream].Bytes()[r.sent[stream].Len()-len(text):])
		return
	}
	rest := r.pending[stream] + text
	r.records.Reset()
	for {
		end := strings.IndexByte(rest[:min(len(rest), dockerPiece)], '\n') + 1
		if end == 0 && len(rest) < dockerPiece {
			break
		}
		if end == 0 {
			end = dockerPiece
		}
		r.writeJSONRecord(&r.records, stream, rest[:end])
		rest = rest[end:]
	}
	r.pending[stream] = rest
	r.spoolJSON(r.records.Bytes())
}

// exit is the container ending, at which Docker spools an unterminated line.
func (r *rig) exit() {
	for stream, rest := range r.pending {
		if len(rest) > 0 {
			r.spoolJSON(r.jsonRecord(stream, rest))
		}
	}
	r.pending = [2]string{}
}

func (r *rig) jsonRecord(stream int, text string) []byte {
	var record bytes.Buffer
	r.writeJSONRecord(&record, stream, text)
	return record.Bytes()
}

func (r *rig) writeJSONRecord(out *bytes.Buffer, stream int, text string) {
	r.clock = r.clock.Add(time.Microsecond)
	require.NoError(r.t, json.NewEncoder(out).Encode(struct {
		Log    string `json:"log"`
		Stream string `json:"stream"`
		Time   string `json:"time"`
	}{text, streamNames[stream], r.clock.Format(time.RFC3339Nano)}))
}

func (r *rig) spoolJSON(records []byte) {
	if info, err := os.Stat(r.source.JSONFile); err == nil && info.Size() >= int64(r.maxSize) {
		r.rotateSpool()
	}
	r.append(r.source.JSONFile, records)
}

func (r *rig) rotateSpool() {
	name := func(n int) string { return strings.TrimSuffix(r.source.JSONFile+"."+strconv.Itoa(n), ".0") }
	oldest := 0
	for ; oldest < r.maxFiles-1; oldest++ {
		if _, err := os.Stat(name(oldest)); err != nil {
			break
		}
	}
	_ = os.Remove(name(oldest))
	for n := oldest; n > 0; n-- {
		require.NoError(r.t, os.Rename(name(n-1), name(n)))
	}
}

// renameLog is the first half of kubelet's rotation.
func (r *rig) renameLog() {
	r.rotatedLogs = append(r.rotatedLogs, r.log+"."+strconv.Itoa(len(r.rotatedLogs)))
	require.NoError(r.t, os.Rename(r.log, r.rotatedLogs[len(r.rotatedLogs)-1]))
}

// renameLogBack is what kubelet does when a reopen fails.
func (r *rig) renameLogBack() {
	last := len(r.rotatedLogs) - 1
	require.NoError(r.t, os.Rename(r.rotatedLogs[last], r.log))
	r.rotatedLogs = r.rotatedLogs[:last]
}

// logged reads all the log files as kubelet would, and returns each stream's text.
func (r *rig) logged() [2]string {
	var streams [2]strings.Builder
	for stream := range streams {
		streams[stream].Grow(r.sent[stream].Len())
	}
	for _, name := range append(r.rotatedLogs[:len(r.rotatedLogs):len(r.rotatedLogs)], r.log) {
		text, err := os.ReadFile(name)
		require.NoError(r.t, err)
		for line := range bytes.Lines(text[:bytes.LastIndexByte(text, '\n')+1]) {
			fields := bytes.SplitN(line, []byte(" "), 4)
			_, err := time.Parse(time.RFC3339Nano, string(fields[0]))
			if err != nil || len(fields) != 4 || len(fields[3]) > r.longestLine+1 {
				r.t.Fatalf("bad record %.100q", line)
			}
			if string(fields[2]) == "P" {
				fields[3] = bytes.TrimSuffix(fields[3], []byte("\n"))
			}
			streams[slices.Index([]string{"stdout", "stderr"}, string(fields[1]))].Write(fields[3])
		}
	}
	return [2]string{streams[stdout].String(), streams[stderr].String()}
}

func (r *rig) awaitLogged(stream int, want string) {
	r.t.Helper()
	for deadline := time.Now().Add(patience); r.logged()[stream] != want; time.Sleep(5 * time.Millisecond) {
		require.True(r.t, time.Now().Before(deadline), "the log holds %.200q", r.logged()[stream])
	}
}

// requireExact checks that the log holds all that was printed, once and in order.
func (r *rig) requireExact() {
	r.t.Helper()
	for stream, got := range r.logged() {
		want := r.sent[stream].Bytes()
		if got == string(want) {
			continue
		}
		same := 0
		for same < min(len(want), len(got)) && want[same] == got[same] {
			same++
		}
		r.t.Fatalf("%s differs at byte %d: want %.60q, got %.60q", streamNames[stream], same, want[same:], got[same:])
	}
	require.Zero(r.t, r.lost.Load())
}

func numbered(from, to int) string {
	var text strings.Builder
	for n := from; n < to; n++ {
		text.WriteString("line " + strconv.Itoa(n) + "\n")
	}
	return text.String()
}
