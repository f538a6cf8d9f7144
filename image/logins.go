package image

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/registry"
)

// pullLogins chooses the login for each endpoint of one pull, and remembers its choices for the pull's error.
type pullLogins struct {
	key pullKey
	// helperTimeout bounds a credential helper of the node-wide file. Zero means for ever.
	helperTimeout time.Duration

	chosen []backend.Credentials
	// sources say which login each host got, and faults why one got none.
	sources, faults []string
}

// forHost is the pull's Login callback.
func (l *pullLogins) forHost(ctx context.Context, host string) (backend.Credentials, error) {
	credentials, source, err := l.choose(ctx, host)
	l.chosen = append(l.chosen, credentials)
	l.sources = append(l.sources, source+" for "+host)
	return credentials, err
}

// choose gives the request's login to every endpoint, or only to the one that server_address names, as ParseAuth
// does in containerd's internal/cri/server/images. A login in a file is only for the host that it is listed under.
func (l *pullLogins) choose(ctx context.Context, host string) (_ backend.Credentials, source string, _ error) {
	var none backend.Credentials
	key := l.key
	if key.credentials != none && (key.server == "" || key.server == registry.Host(host)) {
		return key.credentials, "the request's login", nil
	}
	if path := key.registries.PauseLogins; key.isPause && path != "" {
		credentials, err := registry.LookupOnHost(ctx, path, host, key.repository)
		if err != nil {
			return none, "", errclass.WrongState.Errorf("--image-credentials-file %s: %w", path, err)
		}
		if credentials != none {
			return credentials, "the login in --image-credentials-file", nil
		}
	}
	if path := key.registries.GlobalLogins; path != "" {
		if l.helperTimeout > 0 {
			var cancel context.CancelFunc
			ctx, cancel = context.WithTimeout(ctx, l.helperTimeout)
			defer cancel()
		}
		credentials, err := registry.Lookup(ctx, path, host, key.repository)
		if err != nil {
			// Most images need no login, so a broken file must not stop every pull on the node.
			logrus.WithError(err).WithField("image", key.reference).Warn("Pulling without the login in global-credentials-file")
			l.faults = append(l.faults, "--global-credentials-file: "+err.Error())
		} else if credentials != none {
			return credentials, "the login in --global-credentials-file", nil
		}
	}
	return none, "no login", nil
}

// explain adds to a failed pull's error what is known of its logins, and takes their secrets out.
func (l *pullLogins) explain(err error) error {
	var notes []string
	if errors.Is(err, errclass.Unauthenticated) || errors.Is(err, errclass.Denied) {
		notes = l.sources
	}
	if l.key.server != "" && l.key.credentials != (backend.Credentials{}) && !slices.Contains(l.chosen, l.key.credentials) {
		notes = append(notes, fmt.Sprintf("the request's login was not sent, because auth.server_address names %q", l.key.server))
	}
	if notes = slices.Compact(append(notes, l.faults...)); len(notes) > 0 {
		err = fmt.Errorf("%w (%s)", err, strings.Join(notes, "; "))
	}
	return redact(err, append(l.chosen, l.key.credentials))
}
