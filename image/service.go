// Package image is CRI's ImageService over a backend's image store.
package image

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"google.golang.org/grpc"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/backend/connection"
	"github.com/criserver/criserver/internal/errclass"
	"github.com/criserver/criserver/internal/registry"
	"github.com/criserver/criserver/internal/rpc"
)

// Options configure the service.
type Options struct {
	Store backend.ImageStore
	Link  *connection.State
	// PauseImage is pinned, and is pulled with the login in CredentialsFile, if that is set.
	PauseImage      string
	CredentialsFile string
	// FormerPauseImage, if set, stands in for PauseImage while the node has it and lacks that.
	FormerPauseImage string
	// StallTimeout is how long a pull may wait on a silent registry. Zero means for ever.
	StallTimeout time.Duration
	// LayerTotals returns, from memory, what the containers' writable layers use. It may be nil.
	LayerTotals func() (bytes, inodes uint64)
	// ObservePull is told of each download, however many callers shared it. It may be nil.
	ObservePull func(time.Duration, error)
	// ObservePullStage is told, while a download runs and at its end, what each stage has added. It may be nil.
	ObservePullStage func(stage string, bytes int64, took time.Duration)
}

// Service implements runtimeapi.ImageServiceServer. Its errors carry a class from package errclass.
type Service struct {
	runtimeapi.UnimplementedImageServiceServer

	options Options
	// formerPause is the zero name if nothing may stand in for pause.
	pause, formerPause name
	registries         atomic.Pointer[registries]
	pulls              pulls
	usage              usage
}

// New returns a service. It does not need the daemon.
func New(options Options) (*Service, error) {
	pause, err := parseName(options.PauseImage)
	if err != nil {
		return nil, fmt.Errorf("--pod-infra-container-image: %w", err)
	}
	var formerPause name
	if options.FormerPauseImage != "" {
		if formerPause, err = parseName(options.FormerPauseImage); err != nil {
			return nil, fmt.Errorf("the former pause image: %w", err)
		}
	}
	if options.LayerTotals == nil {
		options.LayerTotals = func() (uint64, uint64) { return 0, 0 }
	}
	if options.ObservePull == nil {
		options.ObservePull = func(time.Duration, error) {}
	}
	if options.ObservePullStage == nil {
		options.ObservePullStage = func(string, int64, time.Duration) {}
	}
	s := &Service{options: options, pause: pause, formerPause: formerPause}
	return s, s.SetRegistries(registry.Settings{PauseLogins: options.CredentialsFile})
}

// guarded runs all of one call that needs the daemon under one Guard. Guard refuses new calls while the
// daemon is slow to answer pings, so a call that used it once for each step could be refused halfway.
func guarded[T any](ctx context.Context, s *Service, call func(context.Context) (T, error)) (result T, err error) {
	err = s.options.Link.Guard(ctx, func(ctx context.Context) (err error) {
		result, err = call(ctx)
		return err
	})
	return result, err
}

// Resolve finds an image by a reference in any spelling, its ID, or a prefix of its ID.
func (s *Service) Resolve(ctx context.Context, text string) (*backend.Image, error) {
	wanted, err := parseName(text)
	if err != nil {
		return nil, err
	}
	return guarded(ctx, s, func(ctx context.Context) (*backend.Image, error) { return s.find(ctx, wanted) })
}

func (s *Service) find(ctx context.Context, wanted name) (*backend.Image, error) {
	for _, spelling := range []string{wanted.reference, wanted.id} {
		if spelling == "" {
			continue
		}
		if image, err := s.options.Store.Image(ctx, spelling); err == nil || errclass.NotFound.Ignore(err) != nil {
			return image, err
		}
	}
	return nil, errclass.NotFound.Errorf("image %q is not on this node", wanted.text)
}

// findSpec returns nil for an absent image. pause is the name to describe it with.
func (s *Service) findSpec(ctx context.Context, spec *runtimeapi.ImageSpec) (image *backend.Image, pause name, err error) {
	wanted, err := s.parseSpec(spec)
	if err != nil {
		return nil, name{}, err
	}
	pause = s.pause
	err = s.options.Link.Guard(ctx, func(ctx context.Context) (err error) {
		if image, err = s.find(ctx, wanted); err == nil && s.formerPause.matches(image) {
			_, pause, err = s.findPause(ctx)
		}
		return err
	})
	if err != nil {
		return nil, name{}, errclass.NotFound.Ignore(err)
	}
	return image, pause, nil
}

func (s *Service) parseSpec(spec *runtimeapi.ImageSpec) (name, error) {
	wanted, err := parseName(spec.GetImage())
	if err != nil {
		return name{}, err
	}
	return wanted, s.checkHandler(spec.GetRuntimeHandler())
}

func (s *Service) checkHandler(handler string) error {
	if handler == "" {
		return nil
	}
	// Without the daemon, its handlers may not be known yet.
	if err := s.options.Link.Err(); err != nil {
		return err
	}
	if _, known := s.options.Link.Facts().Handler(handler); !known {
		return errclass.Invalid.Errorf("runtime_handler %q is not configured on this node", handler)
	}
	return nil
}

// ListImages lists every image, or the one that the filter names.
func (s *Service) ListImages(ctx context.Context, request *runtimeapi.ListImagesRequest) (*runtimeapi.ListImagesResponse, error) {
	images, err := s.list(ctx, request.GetFilter())
	if err != nil {
		return nil, err
	}
	return &runtimeapi.ListImagesResponse{Images: images}, nil
}

// StreamImages is ListImages in batches.
func (s *Service) StreamImages(request *runtimeapi.StreamImagesRequest, stream grpc.ServerStreamingServer[runtimeapi.StreamImagesResponse]) error {
	images, err := s.list(stream.Context(), request.GetFilter())
	if err != nil {
		return err
	}
	return rpc.SendBatches(images, func(images []*runtimeapi.Image) error {
		return stream.Send(&runtimeapi.StreamImagesResponse{Images: images})
	})
}

func (s *Service) list(ctx context.Context, filter *runtimeapi.ImageFilter) ([]*runtimeapi.Image, error) {
	if filter.GetImage().GetImage() != "" {
		image, pause, err := s.findSpec(ctx, filter.GetImage())
		if image == nil {
			return nil, err
		}
		return []*runtimeapi.Image{s.describe(image, pause)}, nil
	}
	if err := s.checkHandler(filter.GetImage().GetRuntimeHandler()); err != nil {
		return nil, err
	}
	stored, err := s.listStore(ctx)
	if err != nil {
		return nil, err
	}
	pause := s.pauseAmong(stored)
	images := make([]*runtimeapi.Image, len(stored))
	for i, image := range stored {
		images[i] = s.describe(image, pause)
	}
	return images, nil
}

func (s *Service) listStore(ctx context.Context) ([]*backend.Image, error) {
	started := time.Now()
	images, err := guarded(ctx, s, s.options.Store.Images)
	if err == nil {
		s.countListed(ctx, images, started)
	}
	return images, err
}

// ImageStatus describes an image. An absent one gives an empty answer.
func (s *Service) ImageStatus(ctx context.Context, request *runtimeapi.ImageStatusRequest) (*runtimeapi.ImageStatusResponse, error) {
	image, pause, err := s.findSpec(ctx, request.GetImage())
	if err != nil {
		return nil, err
	}
	response := &runtimeapi.ImageStatusResponse{}
	if image == nil {
		return response, nil
	}
	response.Image = s.describe(image, pause)
	if request.GetVerbose() {
		// This is where containerd and CRI-O put the configuration, so templates for crictl carry over.
		var info struct {
			ImageSpec struct {
				Config ocispec.ImageConfig `json:"config"`
			} `json:"imageSpec"`
		}
		info.ImageSpec.Config = image.Config
		encoded, err := json.Marshal(info)
		if err != nil {
			return nil, err
		}
		response.Info = map[string]string{"info": string(encoded)}
	}
	return response, nil
}

// RemoveImage removes an image with all its names. An absent one is no error.
func (s *Service) RemoveImage(ctx context.Context, request *runtimeapi.RemoveImageRequest) (*runtimeapi.RemoveImageResponse, error) {
	wanted, err := s.parseSpec(request.GetImage())
	if err != nil {
		return nil, err
	}
	err = s.options.Link.Guard(ctx, func(ctx context.Context) error { return s.remove(ctx, wanted) })
	if errclass.NotFound.Ignore(err) != nil {
		return nil, err
	}
	return &runtimeapi.RemoveImageResponse{}, nil
}

// remove spares an image that others need. kubelet's collector sees only pods' containers, so it takes such an image for unused.
func (s *Service) remove(ctx context.Context, wanted name) error {
	image, err := s.find(ctx, wanted)
	if err != nil {
		return err
	}
	users, err := s.options.Store.OtherUsers(ctx, image)
	if err != nil {
		return err
	}
	if len(users) > 0 {
		return errclass.WrongState.Errorf("image %s is used by container %s, which criserver did not make (remove that container first)", image.ID, slices.Min(users))
	}
	if err := s.options.Store.RemoveImage(ctx, image.ID); errclass.NotFound.Ignore(err) != nil {
		return err
	}
	s.usage.removed(image.ID)
	return nil
}

func (s *Service) describe(image *backend.Image, pause name) *runtimeapi.Image {
	described := &runtimeapi.Image{
		Id:          image.ID,
		RepoTags:    image.RepoTags,
		RepoDigests: image.RepoDigests,
		Size:        image.Size,
		Spec:        &runtimeapi.ImageSpec{Image: image.ID},
		Pinned:      image.Pinned || pause.matches(image) || s.registries.Load().pins(image),
	}
	user, _, _ := strings.Cut(image.Config.User, ":")
	if uid, err := strconv.ParseInt(user, 10, 64); err == nil {
		described.Uid = &runtimeapi.Int64Value{Value: uid}
	} else {
		described.Username = user
	}
	return described
}
