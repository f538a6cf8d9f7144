package streaming

import (
	"crypto/rand"
	"sync"
	"time"

	"github.com/criserver/criserver/internal/errclass"
)

const (
	tokenLifetime = time.Minute
	maxTokens     = 1000
)

// tokens holds the URLs that are handed out and not yet used. A token is a client's only proof of right.
type tokens struct {
	mu      sync.Mutex
	pending map[string]ticket
}

type ticket struct {
	serve  session
	expiry *time.Timer
}

func (t *tokens) issue(kind string, serve session) (path string, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.pending) >= maxTokens {
		return "", errclass.Exhausted.Errorf("%d stream URLs are already waiting for their clients; each expires after %s", maxTokens, tokenLifetime)
	}
	if t.pending == nil {
		t.pending = map[string]ticket{}
	}
	path = "/" + kind + "/" + rand.Text()
	t.pending[path] = ticket{serve, time.AfterFunc(tokenLifetime, func() { t.redeem(path) })}
	return path, nil
}

func (t *tokens) redeem(path string) (session, bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	ticket, found := t.pending[path]
	if found {
		ticket.expiry.Stop()
		delete(t.pending, path)
	}
	return ticket.serve, found
}
