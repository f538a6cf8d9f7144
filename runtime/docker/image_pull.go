package docker

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/containerd/errdefs"
	"github.com/distribution/reference"
	"github.com/docker/docker/api/types/image"
	"github.com/docker/docker/api/types/registry"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
)

// Pull has Docker fetch an image. Ending ctx stops the download.
func (b *Backend) Pull(ctx context.Context, pull backend.Pull) (*backend.Image, error) {
	d, err := b.daemon()
	if err != nil {
		return nil, err
	}
	named, err := reference.ParseDockerRef(pull.Reference)
	if err != nil {
		return nil, errclass.Invalid.Errorf("image %q: %w", pull.Reference, err)
	}
	// Docker takes one login, and decides itself whether a mirror gets it.
	login, err := pull.LoginFor(ctx, reference.Domain(named))
	if err != nil {
		return nil, err
	}
	auth, err := encodeCredentials(reference.Domain(named), login)
	if err != nil {
		return nil, err
	}
	pull = pull.WithDefaults()
	progress := pull.Progress
	progress(false)
	records, err := d.syncRecords(ctx, named.String())
	if err != nil {
		return nil, err
	}
	pinned := records.pinsName(named.String())
	progress(true)
	digest, err := ask(d, "image_pull", func() (string, error) {
		messages, err := d.api.ImagePull(ctx, named.String(), image.PullOptions{RegistryAuth: auth})
		if err != nil {
			return "", err
		}
		defer messages.Close()
		return followPull(messages, progress, pull.Meter)
	})
	progress(false)
	if pinned {
		err = errors.Join(err, d.pinAgain(ctx, named.String()))
	}
	if err != nil {
		return nil, classifyPull(err)
	}
	pulled, err := b.Image(ctx, named.String())
	if _, tagged := named.(reference.Tagged); err == nil && tagged && digest != "" {
		b.images.pulled(pulled.ID, named.String(), named.Name()+"@"+digest)
	}
	return pulled, err
}

// classifyPull goes by the text, because Docker passes most of a registry's answers on as its own failure, and
// a refused login as "not found" (translatePullError in moby's daemon/internal/distribution/errors.go, and
// daemon/containerd/registry_errors.go).
func classifyPull(err error) error {
	switch {
	case errdefs.IsPermissionDenied(err), errclass.Mentions(err, "403 Forbidden", "HTTP 403", "'docker login': denied", "from registry: denied"):
		return errclass.Denied.Wrap(err)
	case errdefs.IsUnauthorized(err), errclass.Mentions(err, "401 Unauthorized", "HTTP 401", ": unauthorized", "unauthorized: ",
		"authentication required", "no basic auth credentials", "pull access denied"):
		return errclass.Unauthenticated.Wrap(err)
	case errdefs.IsResourceExhausted(err), errclass.Mentions(err, "429 Too Many Requests", "HTTP 429", "toomanyrequests: "):
		return errclass.Exhausted.Wrap(err)
	case errclass.Mentions(err, "NAME_UNKNOWN", "MANIFEST_UNKNOWN", "manifest unknown"):
		return errclass.NotFound.Wrap(err)
	}
	return err
}

func encodeCredentials(host string, credentials backend.Credentials) (string, error) {
	if credentials == (backend.Credentials{}) {
		return "", nil
	}
	return registry.EncodeAuthConfig(registry.AuthConfig{
		ServerAddress: host,
		Username:      credentials.Username,
		Password:      credentials.Password,
		IdentityToken: credentials.IdentityToken,
		RegistryToken: credentials.RegistryToken,
	})
}

// pullStep is where one layer is.
type pullStep struct {
	status string
	bytes  int64
}

// waitsOnRegistry is false for a layer that waits its turn: that depends on other downloads.
func (s pullStep) waitsOnRegistry() bool {
	return s.status == "Pulling fs layer" || s.status == "Downloading" || strings.HasPrefix(s.status, "Retrying")
}

// followPull reads Docker's progress messages to their end, and returns the digest that they name. With the containerd
// image store, Docker repeats a stalled layer's message ten times a second, so only a change counts as progress
// (UpdateProgress in moby's daemon/containerd/progress.go).
func followPull(messages io.Reader, progress func(waiting bool), meter backend.PullMeter) (digest string, _ error) {
	layers := map[string]pullStep{}
	stages := pullStages{meter, map[string]*layerStage{}}
	defer stages.end()
	decoder := json.NewDecoder(messages)
	for {
		var message struct {
			ID, Status, Error string
			ErrorDetail       struct{ Message string }
			ProgressDetail    struct{ Current, Total int64 }
		}
		switch err := decoder.Decode(&message); {
		case errors.Is(err, io.EOF):
			return digest, nil
		case err != nil:
			return "", fmt.Errorf("read the pull's progress: %w", err)
		case message.ErrorDetail.Message != "":
			return "", errors.New(message.ErrorDetail.Message)
		case message.Error != "":
			return "", errors.New(message.Error)
		}
		if named, found := strings.CutPrefix(message.Status, "Digest: "); found {
			digest = named
		}
		if message.ID != "" && !strings.HasPrefix(message.Status, "Pulling from") {
			step := pullStep{message.Status, message.ProgressDetail.Current}
			if layers[message.ID] == step {
				continue
			}
			layers[message.ID] = step
			stages.step(message.ID, step, message.ProgressDetail.Total)
		}
		waiting := len(layers) == 0
		for _, step := range layers {
			waiting = waiting || step.waitsOnRegistry()
		}
		progress(waiting)
	}
}
