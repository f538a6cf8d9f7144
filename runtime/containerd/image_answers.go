package containerd

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"

	"github.com/containerd/containerd/v2/core/remotes/docker"
	remoteerrors "github.com/containerd/containerd/v2/core/remotes/errors"
	"google.golang.org/grpc/codes"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/registry"
)

// answers has each endpoint's last answer about one manifest or blob. containerd's resolver reports only one
// of them, and ranks a 404 above a refused login or a failed connection (Resolve in core/remotes/docker/resolver.go).
type answers struct {
	mu   sync.Mutex
	list []answer
}

type answer struct {
	endpoint, text string
	// status is 0 if there was no HTTP answer.
	status int
}

type answersKey struct{}

// collectAnswers returns a context whose requests are recorded.
func collectAnswers(ctx context.Context) (context.Context, *answers) {
	collected := &answers{}
	return context.WithValue(ctx, answersKey{}, collected), collected
}

func recordAnswer(ctx context.Context, latest answer) {
	a, collecting := ctx.Value(answersKey{}).(*answers)
	if !collecting {
		return
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if i := slices.IndexFunc(a.list, func(earlier answer) bool { return earlier.endpoint == latest.endpoint }); i >= 0 {
		a.list[i] = latest
	} else {
		a.list = append(a.list, latest)
	}
}

// explain replaces err if no endpoint served the object.
func (a *answers) explain(object string, err error) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if err == nil || len(a.list) == 0 {
		return err
	}
	var texts []string
	var statuses []int
	for _, answer := range a.list {
		if answer.status != 0 && answer.status < http.StatusBadRequest {
			return err
		}
		texts, statuses = append(texts, answer.endpoint+" "+answer.text), append(statuses, answer.status)
	}
	text := fmt.Sprintf("no endpoint served %s: %s", object, strings.Join(texts, "; "))
	if said, found := errors.AsType[docker.Errors](err); found {
		text += fmt.Sprintf(": %.500q", said.Error())
	}
	return classOfStatuses(statuses).Wrap(backend.EndpointsError(text))
}

// classOfStatuses says "not found" only if every endpoint did: one that refused or was away may have the image.
func classOfStatuses(statuses []int) errclass.Class {
	switch {
	case slices.Contains(statuses, http.StatusUnauthorized):
		return errclass.Unauthenticated
	case slices.Contains(statuses, http.StatusForbidden):
		return errclass.Denied
	case slices.Contains(statuses, http.StatusTooManyRequests):
		return errclass.Exhausted
	case slices.Min(statuses) == http.StatusNotFound && slices.Max(statuses) == http.StatusNotFound:
		return errclass.NotFound
	}
	// Unavailable would say that the daemon is away.
	return errclass.Class(codes.Unknown)
}

// recordAnswers makes an endpoint record what it answers, and what its token service does.
func recordAnswers(host *docker.RegistryHost) {
	recorder := answerRecorder{Authorizer: host.Authorizer, transport: host.Client.Transport, endpoint: registry.URL(*host), host: host.Host}
	// Endpoints share a client.
	client := *host.Client
	client.Transport = recorder
	host.Client, host.Authorizer = &client, recorder
}

type answerRecorder struct {
	docker.Authorizer
	transport      http.RoundTripper
	endpoint, host string
}

// RoundTrip records no URL, since one that a registry redirects to is often signed.
func (r answerRecorder) RoundTrip(request *http.Request) (*http.Response, error) {
	response, err := r.transport.RoundTrip(request)
	latest := answer{endpoint: r.endpoint}
	switch {
	case err == nil:
		latest.status, latest.text = response.StatusCode, "answered "+statusText(response.StatusCode)
	case request.Context().Err() != nil:
		latest.text = "gave no answer"
	default:
		latest.text = "gave no answer: " + err.Error()
	}
	if request.URL.Host != r.host {
		latest.text = "redirected to " + request.URL.Host + ", which " + latest.text
	}
	recordAnswer(request.Context(), latest)
	return response, err
}

func (r answerRecorder) Authorize(ctx context.Context, request *http.Request) error {
	err := r.Authorizer.Authorize(ctx, request)
	if refusal, found := errors.AsType[remoteerrors.ErrUnexpectedStatus](err); found {
		status := refusal.StatusCode
		text := "asked for a token, and its token service answered " + statusText(status)
		if status == http.StatusNotFound || status < http.StatusBadRequest {
			// That says nothing of the image.
			status = 0
		}
		recordAnswer(ctx, answer{r.endpoint, text, status})
	} else if err != nil {
		recordAnswer(ctx, answer{r.endpoint, "asked for a token, and none came: " + err.Error(), 0})
	}
	return err
}

func statusText(status int) string {
	return strings.TrimSpace(fmt.Sprint(status, " ", http.StatusText(status)))
}
