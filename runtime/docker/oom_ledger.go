package docker

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
)

// oomLedger finds OOM kills on cgroup v2, where a parent still counts those of a child that is gone.
// What a parent counts beyond its living children, and no earlier exit has claimed, belongs to the
// container that has just exited.
type oomLedger struct {
	mu       sync.Mutex
	accounts map[string]*oomAccount
}

// oomAccount is shared by the watched containers of one parent cgroup.
type oomAccount struct {
	ledger  *oomLedger
	dir     string
	holders int
	claimed int64
}

func (l *oomLedger) open(parentDir string) *oomAccount {
	l.mu.Lock()
	defer l.mu.Unlock()
	account := l.accounts[parentDir]
	if account == nil {
		account = &oomAccount{ledger: l, dir: parentDir, claimed: departedKills(parentDir)}
		if l.accounts == nil {
			l.accounts = map[string]*oomAccount{}
		}
		l.accounts[parentDir] = account
	}
	account.holders++
	return account
}

// close reports whether there were kills to claim.
func (a *oomAccount) close() bool {
	if a == nil {
		return false
	}
	a.ledger.mu.Lock()
	defer a.ledger.mu.Unlock()
	if a.holders--; a.holders == 0 {
		delete(a.ledger.accounts, a.dir)
	}
	before := a.claimed
	a.claimed = max(before, departedKills(a.dir))
	return a.claimed > before
}

// departedKills reads the parent first, so that a kill between the reads is not taken for a departed one.
func departedKills(dir string) int64 {
	kills := oomKills(filepath.Join(dir, "memory.events"))
	if kills == 0 {
		return 0
	}
	children, _ := os.ReadDir(dir)
	for _, child := range children {
		if child.IsDir() {
			kills -= oomKills(filepath.Join(dir, child.Name(), "memory.events"))
		}
	}
	return max(kills, 0)
}

// oomKills reads memory.events or memory.oom_control. A cgroup that is gone has none.
func oomKills(file string) int64 {
	data, _ := os.ReadFile(file)
	for line := range strings.Lines(string(data)) {
		if count, found := strings.CutPrefix(line, "oom_kill "); found {
			kills, _ := strconv.ParseInt(strings.TrimSpace(count), 10, 64)
			return kills
		}
	}
	return 0
}
