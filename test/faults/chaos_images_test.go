package faults

import (
	"context"
	cryptorand "crypto/rand"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

// longestDownloadDelay is the most that a download is held up. Layers then arrive in any order, and kills fall between them.
const longestDownloadDelay = 150 * time.Millisecond

// imageModel pulls and removes a few images that share layers.
type imageModel struct {
	*chaos
	images []chaosImage
	// before is what the node had without them.
	before       []string
	beforeListed []*runtimeapi.Image

	pulls, cutPulls, runs, removals atomic.Int64
}

type chaosImage struct {
	testbed.LayeredImage
	// check is a command that succeeds if each layer's file is whole.
	check string
}

func (c *chaos) newImageModel() *imageModel {
	c.Collect()
	m := &imageModel{chaos: c, before: c.ImageObjects(testbed.ContainerdNamespace())}
	var err error
	m.beforeListed, err = m.list()
	require.NoError(c.t, err)

	var layers []testbed.Layer
	var checks []string
	// The first has several ranges.
	for i, size := range []int{9 << 20, 1 << 20, 1 << 10, 1 << 10} {
		content, name := make([]byte, size), fmt.Sprint("data-", i)
		_, _ = cryptorand.Read(content)
		layer := c.Registry.Layer(testbed.StoredGzip, testbed.File{Content: string(content)}.At(name))
		c.Registry.Misbehave(layer.Digest, func(w http.ResponseWriter, request *http.Request, download http.Handler) {
			time.Sleep(rand.N(longestDownloadDelay))
			download.ServeHTTP(w, request)
		})
		layers, checks = append(layers, layer), append(checks, fmt.Sprintf(`[ "$(crc32 /%s)" = "%08x /%[1]s" ]`, name, crc32.ChecksumIEEE(content)))
	}
	// Two share a parent, and the third has a layer of each on another.
	for _, picks := range [][]int{{0, 1}, {0, 2, 3}, {3, 1}} {
		stack, check := []testbed.Layer{c.Registry.BusyboxLayer()}, "true"
		for _, i := range picks {
			stack, check = append(stack, layers[i]), check+" && "+checks[i]
		}
		m.images = append(m.images, chaosImage{c.Registry.PushLayers("chaos/"+strings.ToLower(cryptorand.Text()), stack...), check})
	}
	return m
}

// live pulls two images at once, runs what is listed, and removes most of it.
func (m *imageModel) live(random *rand.Rand) error {
	var pulls errgroup.Group
	for _, i := range random.Perm(len(m.images))[:2] {
		// A pull that was given up must not leave an image that only a retry would make whole.
		mostTries := 1 + random.IntN(2)
		pulls.Go(func() error { return m.pull(m.images[i], mostTries) })
	}
	if err := pulls.Wait(); err != nil {
		return err
	}
	listed, err := m.listed()
	if err != nil {
		return err
	}
	if err := m.runAll(listed); err != nil {
		return err
	}
	for id := range listed {
		if random.IntN(5) > 0 {
			if err := m.remove(id); err != nil {
				return err
			}
		}
	}
	return nil
}

func (m *imageModel) pull(image chaosImage, mostTries int) error {
	var id string
	tries := 0
	err := m.insist("PullImage", func(ctx context.Context) error {
		if tries++; tries > mostTries {
			return nil
		}
		// A try is not spent on a server that is away.
		if _, err := m.list(); err != nil {
			return err
		}
		reply, err := m.Images.PullImage(ctx, &runtimeapi.PullImageRequest{Image: &runtimeapi.ImageSpec{Image: image.Ref}})
		id = reply.GetImageRef()
		return err
	})
	if tries > 1 {
		m.cutPulls.Add(1)
	}
	if err != nil || id == "" {
		return err
	}
	m.pulls.Add(1)
	listed, err := m.listed()
	if err == nil && listed[id].Ref != image.Ref {
		return fmt.Errorf("%s was pulled as %s, and is not listed", image.Ref, id)
	}
	return err
}

func (m *imageModel) list() (images []*runtimeapi.Image, err error) {
	err = m.insist("ListImages", func(ctx context.Context) error {
		reply, err := m.Images.ListImages(ctx, &runtimeapi.ListImagesRequest{})
		images = reply.GetImages()
		return err
	})
	return images, err
}

// listed gives the images that have appeared, by ID. A call that was cut short may have left one without a name.
func (m *imageModel) listed() (map[string]chaosImage, error) {
	all, err := m.list()
	listed := map[string]chaosImage{}
	for _, image := range all {
		id := image.GetId()
		if i := slices.IndexFunc(m.images, func(ours chaosImage) bool { return id == ours.Config || id == ours.Digest }); i >= 0 {
			listed[id] = m.images[i]
		} else if !slices.ContainsFunc(m.beforeListed, func(known *runtimeapi.Image) bool { return known.GetId() == id }) {
			return nil, fmt.Errorf("no one pulled the listed image %v", image)
		}
	}
	return listed, err
}

// runAll has a container of each image read all its layers.
func (m *imageModel) runAll(images map[string]chaosImage) error {
	if len(images) == 0 {
		return nil
	}
	pod := &podModel{chaos: m.chaos}
	if err := pod.runSandbox(m.PodConfig(testbed.HostNetwork)); err != nil {
		return err
	}
	for id, image := range images {
		container := &containerModel{state: created, quick: true, image: id, precondition: image.check}
		err := pod.create(container)
		if err == nil {
			err = pod.start(container)
		}
		if err != nil {
			return fmt.Errorf("%s is listed as %s, and does not run: %w", image.Ref, id, err)
		}
		m.runs.Add(1)
	}
	return pod.removePod()
}

func (m *imageModel) remove(id string) error {
	err := m.insist("RemoveImage", func(ctx context.Context) error {
		return errorOf(m.Images.RemoveImage(ctx, &runtimeapi.RemoveImageRequest{Image: &runtimeapi.ImageSpec{Image: id}}))
	})
	if err != nil {
		return err
	}
	m.removals.Add(1)
	listed, err := m.listed()
	if image, stays := listed[id]; stays {
		return fmt.Errorf("%s was removed, and is listed", image.Ref)
	}
	return err
}

// requireNothingLeft removes the images, and waits for the collector to free all that their pulls made.
func (m *imageModel) requireNothingLeft() {
	listed, err := m.listed()
	require.NoError(m.t, err)
	for id := range listed {
		require.NoError(m.t, m.remove(id))
	}
	m.t.Logf("%d pulls, and %d cut short or turned away; %d runs of listed images; %d removals", m.pulls.Load(), m.cutPulls.Load(), m.runs.Load(), m.removals.Load())
	assert.Positive(m.t, m.pulls.Load()+m.cutPulls.Load())
	testbed.Eventually(m.t, "the collector to free what the pulls made", func() error {
		if testbed.IsDocker() {
			m.expireDockersLeases()
		}
		m.Collect()
		left := slices.DeleteFunc(m.ImageObjects(testbed.ContainerdNamespace()), func(object string) bool { return slices.Contains(m.before, object) })
		if len(left) > 0 {
			return fmt.Errorf("it leaves %q", left)
		}
		return nil
	})
}

// expireDockersLeases does what eight hours would. Docker keeps what a cancelled pull has fetched for so
// long, for the next one to go on from (withLease in moby's daemon/containerd/leases.go).
func (m *imageModel) expireDockersLeases() {
	for id := range strings.FieldsSeq(m.Ctr("leases", "list", "--quiet", `labels."containerd.io/gc.expire"`)) {
		// Docker may have just deleted it. One that stays is found.
		m.Run("ctr", "--namespace", testbed.ContainerdNamespace(), "leases", "delete", id)
	}
}
