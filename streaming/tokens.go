package streaming

import (
	"crypto/rand"
	"sync"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/criserver/criserver/internal/errclass"
)

const (
	tokenLifetime = time.Minute
	maxTokens     = 1000
)

// tokens holds the URLs that are handed out and not yet used. The token in a URL is the only authentication.
type tokens struct {
	mu      sync.Mutex
	pending map[string]ticket
}

type ticket struct {
	// request is the ExecRequest, AttachRequest or PortForwardRequest that the URL was issued for.
	request proto.Message
	expiry  *time.Timer
}

func (t *tokens) issue(kind string, request proto.Message) (path string, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.pending) >= maxTokens {
		return "", errclass.Exhausted.Errorf("%d stream URLs are already waiting for their clients; each expires after %s", maxTokens, tokenLifetime)
	}
	if t.pending == nil {
		t.pending = map[string]ticket{}
	}
	path = "/" + kind + "/" + rand.Text()
	t.pending[path] = ticket{request, time.AfterFunc(tokenLifetime, func() { t.redeem(path) })}
	return path, nil
}

func (t *tokens) redeem(path string) (proto.Message, bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	ticket, found := t.pending[path]
	if found {
		ticket.expiry.Stop()
		delete(t.pending, path)
	}
	return ticket.request, found
}
