package crilog

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/criserver/criserver/internal/errclass"
)

func TestOutputIsFollowedAsItComes(t *testing.T) {
	eachSpool(t, func(t *testing.T, r *rig) {
		f := r.follow()
		require.FileExists(t, r.log)
		r.print(stdout, "one\ntw")
		r.awaitLogged(stdout, "one\n")
		r.print(stderr, "oops\n")
		r.awaitLogged(stderr, "oops\n")
		r.print(stdout, "o\nend")
		r.exit()
		require.NoError(t, f.Finish(t.Context()))
		require.NoError(t, f.Finish(t.Context()))
		r.requireExact()

		text, err := os.ReadFile(r.log)
		require.NoError(t, err)
		assert.Regexp(t, `^\S+Z stdout F one\n\S+Z stderr F oops\n\S+Z stdout F two\n\S+Z stdout P end\n$`, string(text))
		assert.EqualValues(t, len(text), r.written.Load())
		require.ErrorIs(t, f.Reopen(), errclass.WrongState)
		f.Close()
	})
}

func TestPlainOutputIsByteExact(t *testing.T) {
	r := newRig(t, "plain")
	f := r.follow()
	r.print(stdout, "\x00\xff\xfe\r\n"+strings.Repeat("z", 100<<10)+"\n"+strings.Repeat("\n", 300<<10))
	require.NoError(t, f.Finish(t.Context()))
	r.requireExact()
}

func TestSpoolDirectoryMayAppearLate(t *testing.T) {
	r := newRig(t, "json")
	dir := filepath.Dir(r.source.JSONFile)
	require.NoError(t, os.Remove(dir))
	r.follow()
	require.NoError(t, os.Mkdir(dir, 0o700))
	for _, line := range []string{"polled\n", "watched\n"} {
		r.print(stdout, line)
		r.awaitLogged(stdout, r.sent[stdout].String())
	}
}

func TestRotationsRaceWithOutput(t *testing.T) {
	eachSpool(t, func(t *testing.T, r *rig) {
		r.maxSize = 64 << 10
		f := r.follow()
		for n := range 200 {
			r.print(n%2, numbered(n*200, (n+1)*200))
			if n%10 == 0 {
				r.renameLog()
				require.NoError(t, f.Reopen())
				require.FileExists(t, r.log)
			}
		}
		require.NoError(t, f.Finish(t.Context()))
		r.requireExact()
	})
}

func TestShutdownAndResume(t *testing.T) {
	eachSpool(t, func(t *testing.T, r *rig) {
		f := r.follow()
		r.print(stdout, numbered(0, 100))
		r.awaitLogged(stdout, numbered(0, 100))
		require.NoError(t, f.manager.Close())
		require.ErrorIs(t, f.Finish(t.Context()), errclass.Unavailable)
		r.print(stdout, numbered(100, 200))
		require.NoError(t, r.follow().Finish(t.Context()))
		require.NoError(t, r.follow().Finish(t.Context()))
		r.requireExact()
	})
}

func TestUndoneReopenOfAQuietContainer(t *testing.T) {
	t.Parallel()
	r := newRig(t, "plain")
	f := r.followSavingOften()
	r.renameLog()
	require.NoError(t, f.Reopen())
	r.print(stdout, "into the new file\n")
	r.awaitLogged(stdout, "into the new file\n")
	r.renameLogBack()
	r.awaitLogged(stdout, "into the new file\n")
}

func TestReopenUndoneAfterTheLastSave(t *testing.T) {
	t.Parallel()
	r := newRig(t, "plain")
	f := r.followSavingOften()
	r.renameLog()
	require.NoError(t, f.Reopen())
	r.print(stdout, "into the new file\n")
	r.awaitLogged(stdout, "into the new file\n")
	require.Eventually(t, func() bool {
		f.io.Lock()
		defer f.io.Unlock()
		f.transcoder.rotatedAt = time.Time{} // As if rotationGrace had passed.
		return f.transcoder.unsaved == 0
	}, patience, 10*time.Millisecond)
	time.Sleep(100 * time.Millisecond) // For the pass that follows a save.
	r.renameLogBack()
	r.awaitLogged(stdout, "into the new file\n")
}

func TestReopenUndoneBeyondWhatIsKeptIsCounted(t *testing.T) {
	r := newRig(t, "plain")
	run := r.transcoder()
	r.renameLog()
	require.NoError(t, run.reopen())
	run.rotatedAt = time.Time{}
	r.print(stdout, strings.Repeat(strings.Repeat("x", 1023)+"\n", undoSize>>10))
	r.drain(run, false)
	run.save()
	run.close()
	r.renameLogBack()
	r.transcoder().close()
	assert.EqualValues(t, undoSize, r.lost.Load())
}

func TestShutdownPassesOverAHungLog(t *testing.T) {
	t.Parallel()
	r := newRig(t, "plain")
	m, err := NewManager(r.counters(), DefaultMaxLine)
	require.NoError(t, err)
	m.suspendTimeout = 50 * time.Millisecond
	f := r.followWith(m)
	f.io.Lock() // As a write that does not return holds it.
	require.ErrorContains(t, m.Close(), "does not answer")
	f.io.Unlock()
	<-f.done
}

func TestExitedContainersLogHasItsName(t *testing.T) {
	r := newRig(t, "plain")
	r.transcoder().close()
	r.renameLog()
	r.print(stdout, "while down\n")
	require.NoError(t, r.follow().Finish(t.Context()))
	r.requireExact()
}

func TestSpoolIsTrimmedEvenWithNoLog(t *testing.T) {
	for _, logPath := range []string{"app/0.log", ""} {
		r := newRig(t, "plain")
		_, err := r.manager().Follow(r.source, r.logDir, logPath, r.cursorFile)
		require.NoError(t, err)
		r.print(stdout, strings.Repeat(strings.Repeat("x", 1023)+"\n", 10<<10))
		require.Eventually(t, func() bool {
			var stat unix.Stat_t
			return unix.Stat(r.source.Stdout, &stat) == nil && stat.Blocks*512 < saveSize
		}, patience, 10*time.Millisecond)
	}
}

func TestLogStaysInsideItsDirectory(t *testing.T) {
	r, outside := newRig(t, "plain"), t.TempDir()
	require.NoError(t, os.Symlink(outside, filepath.Join(r.logDir, "dir")))
	require.NoError(t, os.Symlink(filepath.Join(outside, "file"), filepath.Join(r.logDir, "file")))
	require.NoError(t, syscall.Mkfifo(filepath.Join(r.logDir, "fifo"), 0o600))
	m := r.manager()
	for _, path := range []string{"../x.log", "a/../../x.log", outside + "/x.log", "dir/x.log", "dir/a/x.log", "file", "fifo", "."} {
		_, err := m.Follow(r.source, r.logDir, path, r.cursorFile)
		require.ErrorIs(t, err, errclass.Invalid, path)
		require.ErrorContains(t, err, "log_path")
	}
	entries, err := os.ReadDir(outside)
	require.NoError(t, err)
	assert.Empty(t, entries)
}

// limitFileSize makes writes stop short and then fail, as they do on a full disk.
func limitFileSize(t *testing.T, size uint64) (lift func()) {
	var before unix.Rlimit
	require.NoError(t, unix.Getrlimit(unix.RLIMIT_FSIZE, &before))
	require.NoError(t, unix.Setrlimit(unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: size, Max: before.Max}))
	lift = func() { require.NoError(t, unix.Setrlimit(unix.RLIMIT_FSIZE, &before)) }
	t.Cleanup(lift)
	return lift
}

func TestUnwritableLogHealsInTheBackground(t *testing.T) {
	eachSpool(t, func(t *testing.T, r *rig) {
		r.transcoder().close()
		r.print(stdout, numbered(0, 60_000))
		r.print(stderr, numbered(0, 60_000))
		lift := limitFileSize(t, 2_000_003)
		f := r.follow()
		require.ErrorIs(t, f.Finish(t.Context()), syscall.EFBIG)
		f.io.Lock() // Read between two retries. Each writes part of a record, and then removes it.
		text, err := os.ReadFile(r.log)
		f.io.Unlock()
		require.NoError(t, err)
		require.True(t, strings.HasSuffix(string(text), "\n"), "a torn record was left")
		lift()
		select {
		case <-f.done:
		case <-time.After(patience):
			require.Fail(t, "the follower did not try again")
		}
		require.NoError(t, f.Finish(t.Context()))
		r.requireExact()
	})
}

func TestIdleFollowersHoldNoGoroutine(t *testing.T) {
	r := newRig(t, "plain")
	m := r.manager()
	for n := range 20 {
		f, err := m.Follow(r.source, r.logDir, fmt.Sprint(n, ".log"), fmt.Sprint(r.cursorFile, n))
		require.NoError(t, err)
		require.Eventually(t, func() bool {
			f.mu.Lock()
			defer f.mu.Unlock()
			return !f.running
		}, patience, time.Millisecond)
		assert.Nil(t, f.saveTimer)
		f.Close()
	}
	m.watcher.mu.Lock()
	defer m.watcher.mu.Unlock()
	assert.Empty(t, m.watcher.watched)
}

func BenchmarkTranscode(b *testing.B) {
	for _, kind := range []string{"plain", "json"} {
		b.Run(kind, func(b *testing.B) {
			r := newRig(b, kind)
			run := r.transcoder()
			defer run.close()
			r.print(stdout, strings.Repeat(strings.Repeat("x", 99)+"\n", b.N))
			b.ResetTimer()
			r.drain(run, true)
		})
	}
}
