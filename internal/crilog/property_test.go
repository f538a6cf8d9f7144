package crilog

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// scenario does random things to one container's log: what a container, Docker and kubelet do, and
// the server's death between any two of its system calls.
type scenario struct {
	*rig
	random *rand.Rand
	run    *transcoder
	serial int
	text   bytes.Buffer
	// maxLines, if set, are the settings among which each run chooses.
	maxLines []int
}

var manyX, manyY = strings.Repeat("x", 2*DefaultMaxLine), strings.Repeat("y", 3*DefaultMaxLine)

func TestEachLineOnceWhateverHappens(t *testing.T) {
	for seed := range uint64(26) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			t.Parallel()
			eachSpool(t, func(_ *testing.T, r *rig) {
				r.maxSize = 20 << 10
				s := scenario{rig: r, random: rand.New(rand.NewPCG(seed, 0)), run: r.transcoder()}
				if seed >= 20 {
					s.maxLines = []int{1000, DefaultMaxLine, DefaultMaxLine + 1, 40_000, readSize, LineCeiling}
				}
				actions := []func(){
					s.output, s.output, s.output, s.output, s.copy, s.copy, s.copy, s.save, s.rotate, s.loseReply,
					s.crash, s.crashInWrite, s.crashBeforeReopen, s.crashInReopen, s.crashBeforeReply, s.restartBeforeReopen,
				}
				for range 120 {
					actions[s.random.IntN(len(actions))]()
				}
				r.exit()
				r.drain(s.run, true)
				s.run.close()
				s.run = r.transcoder()
				r.drain(s.run, true)
				s.run.finish()
				s.run.close()
				r.requireExact()
			})
		})
	}
}

// output prints text that may stop anywhere in a line. Some of it looks like the log's own format.
func (s *scenario) output() {
	text := &s.text
	text.Reset()
	for range 1 + s.random.IntN(20) {
		s.serial++
		switch s.random.IntN(16) {
		case 0:
			text.WriteString(manyX[:DefaultMaxLine-2+s.random.IntN(4)])
			text.WriteByte('\n')
		case 1:
			text.WriteString(manyY[:s.random.IntN(3*DefaultMaxLine)])
		case 2:
			text.WriteString("\n\n\r\n")
		case 3:
			text.WriteString(`2026-01-01T00:00:00Z stderr P {"log":"\ <` + "\x00\t\n")
		case 4:
			fmt.Fprintf(text, "unfinished %d ", s.serial)
		default:
			fmt.Fprintf(text, "line %d\n", s.serial)
		}
	}
	if s.maxLines != nil && s.random.IntN(3) == 0 {
		text.WriteString(strings.Repeat(fmt.Sprintf("%7d ", s.serial), s.random.IntN(readSize/5)))
	}
	s.print(s.random.IntN(2), text.String())
}

func (s *scenario) copy() {
	for range 1 + s.random.IntN(4) {
		_, err := s.run.step(false)
		require.NoError(s.t, err)
	}
}

func (s *scenario) save() {
	s.run.rotatedAt = time.Time{}
	s.run.save()
}

func (s *scenario) rotate() {
	s.renameLog()
	s.copy()
	require.NoError(s.t, s.run.reopen())
}

// loseReply is a reopen that kubelet undoes while the server stays up.
func (s *scenario) loseReply() {
	s.rotate()
	s.output()
	s.copy()
	s.save()
	s.renameLogBack()
	s.copy()
}

// down kills the server, lets things happen, and starts it again.
func (s *scenario) down(meanwhile func()) {
	s.run.close()
	meanwhile()
	for range s.random.IntN(3) {
		s.output()
	}
	if s.maxLines != nil {
		s.setMaxLine(s.maxLines[s.random.IntN(len(s.maxLines))])
	}
	s.run = s.transcoder()
}

func (s *scenario) crash() { s.down(func() {}) }

func (s *scenario) crashInWrite() {
	before, err := s.run.log.size()
	require.NoError(s.t, err)
	cursor, err := os.ReadFile(s.cursorFile)
	require.NoError(s.t, err)
	_, err = s.run.step(false)
	require.NoError(s.t, err)
	after, err := s.run.log.size()
	require.NoError(s.t, err)
	if after > before && s.run.unsaved > 1 {
		require.NoError(s.t, s.run.log.file.Truncate(before+s.random.Int64N(after-before)))
		require.NoError(s.t, os.WriteFile(s.cursorFile, cursor, 0o600))
	}
	s.crash()
}

func (s *scenario) crashBeforeReopen() {
	s.renameLog()
	s.copy()
	s.down(s.renameLogBack)
}

// crashInReopen dies with the new file made, but not yet in the cursor.
func (s *scenario) crashInReopen() {
	s.renameLog()
	s.copy()
	s.append(s.log, nil)
	if s.random.IntN(2) == 0 {
		s.down(s.renameLogBack)
	} else {
		s.crash()
	}
}

// crashBeforeReply dies with lines in the new file, which kubelet then overwrites with the old one.
func (s *scenario) crashBeforeReply() {
	s.rotate()
	s.output()
	s.copy()
	s.run.save()
	s.down(s.renameLogBack)
}

// restartBeforeReopen comes back between kubelet's rename and whatever it does next.
func (s *scenario) restartBeforeReopen() {
	s.down(s.renameLog)
	s.copy()
	if s.random.IntN(2) == 0 {
		s.renameLogBack()
	} else {
		require.NoError(s.t, s.run.reopen())
	}
}
