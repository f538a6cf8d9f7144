package contract

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/containerd/containerd/v2/core/images"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/host/containerdapi"
	"github.com/criserver/criserver/test/testbed"
)

// imageRecords is another client of the daemon's image records. Unlike ctr, it gives an event no time to arrive.
func imageRecords(t *testing.T) *containerdapi.Client {
	t.Helper()
	if testbed.IsDocker() && !testbed.IsLatest() {
		t.Skip("the classic store has no records in containerd")
	}
	api, err := containerdapi.New(containerdapi.Address{Socket: testbed.ContainerdSocket, Namespace: testbed.ContainerdNamespace()}, nil)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, api.Close()) })
	return api
}

func TestImageStatusSeesAnotherClientsChangeAtOnce(t *testing.T) {
	n := useInParallel(t)
	records, ctx := imageRecords(t).ImageService(), t.Context()
	var ids []string
	var pulled []images.Image
	for range 2 {
		pushed, _ := imagePush(n, testbed.ImageSpec{Scratch: true})
		ids = append(ids, imageMustPull(t, n.Client, pushed.Ref))
		record, err := records.Get(ctx, pushed.Ref)
		require.NoError(t, err)
		pulled = append(pulled, record)
	}
	repository := strings.TrimSuffix(pulled[0].Name, ":latest") + "-local"
	tag, digested := repository+":1", repository+"@"+pulled[0].Target.Digest.String()
	for range 10 {
		// After each change the first lookup is by another name than the one that changed.
		record, err := records.Create(ctx, images.Image{Name: tag, Target: pulled[0].Target})
		require.NoError(t, err)
		require.Equal(t, ids[0], imageStatus(t, n.Client, digested).GetId())
		require.Equal(t, ids[0], imageStatus(t, n.Client, tag).GetId())

		record.Labels = map[string]string{"io.cri-containerd.pinned": "pinned"}
		_, err = records.Update(ctx, record)
		require.NoError(t, err)
		require.True(t, imageStatus(t, n.Client, ids[0]).GetPinned())

		record.Target = pulled[1].Target
		_, err = records.Update(ctx, record)
		require.NoError(t, err)
		former := imageStatus(t, n.Client, ids[0])
		require.Equal(t, []string{pulled[0].Name}, former.GetRepoTags())
		require.False(t, former.GetPinned())
		require.Contains(t, imageStatus(t, n.Client, ids[1]).GetRepoTags(), tag)
		require.Nil(t, imageStatus(t, n.Client, digested))

		require.NoError(t, records.Delete(ctx, tag))
		require.Equal(t, []string{pulled[1].Name}, imageStatus(t, n.Client, ids[1]).GetRepoTags())
		require.Nil(t, imageStatus(t, n.Client, tag))
	}
}

func TestImageStatusSeesWhatChangedWhileTheServerWasDeaf(t *testing.T) {
	n := testbed.Use(t)
	records := imageRecords(t).ImageService()
	pushed, _ := imagePush(n, testbed.ImageSpec{Scratch: true})
	id := imageMustPull(t, n.Client, pushed.Ref)
	record, err := records.Get(t.Context(), pushed.Ref)
	require.NoError(t, err)
	for range 5 {
		imageStatus(t, n.Client, id)
	}

	n.Server.Freeze()
	n.Containerd.Stop()
	n.Containerd.Start()
	record.Name += "-unheard"
	testbed.Eventually(t, "the test's own client has connected again", func() error {
		_, err := records.Create(t.Context(), record)
		return err
	})
	n.Server.Thaw()
	testbed.Eventually(t, "the server answers", func() error {
		response, err := n.Images.ImageStatus(t.Context(), &runtimeapi.ImageStatusRequest{Image: imageSpec(id)})
		if err == nil {
			assert.Equal(t, []string{pushed.Ref, record.Name}, response.GetImage().GetRepoTags())
		}
		return err
	})
}

func TestImageBarriersDoNotUpsetCtrEvents(t *testing.T) {
	testbed.OnlyOn(t, testbed.Containerd, "Docker's classic store needs no barriers, and its other store has the same ones")
	n := testbed.Use(t)
	events := n.StartProcess("ctr-events", func(context.Context) error { return nil }, "ctr", "--address", testbed.ContainerdSocket, "events")
	testbed.Eventually(t, "ctr has shown several barriers", func() error {
		imageStatus(t, n.Client, testbed.BusyboxImage)
		if strings.Count(events.Log(), " /criserver/barrier/") < 3 {
			return fmt.Errorf("it printed %q", events.Log())
		}
		return nil
	})
	assert.NotContains(t, events.Log(), "unmarshal")
}

func TestImageLookupsListNoImages(t *testing.T) {
	n := testbed.Use(t)
	operation := "Images/List"
	if testbed.IsDocker() {
		if !testbed.IsLatest() {
			t.Skip("the classic store answers an inspect from memory")
		}
		operation = "image_inspect"
	}
	server, metrics := metricsServer(t, n)
	pushed, _ := imagePush(n, testbed.ImageSpec{})
	id := imageMustPull(t, server.Client, pushed.Ref)
	requestsAfterLookups := func() float64 {
		for _, ref := range []string{id, pushed.Ref, strings.Replace(pushed.Ref, ":latest", "@"+pushed.Digest, 1)} {
			require.Equal(t, id, imageStatus(t, server.Client, ref).GetId())
		}
		for _, ref := range []string{pushed.Ref + "-absent", "sha256:" + strings.Repeat("0", 64)} {
			require.Nil(t, imageStatus(t, server.Client, ref))
		}
		pod := server.RunPod(testbed.PodPID(runtimeapi.NamespaceMode_POD))
		pod.Create(testbed.Image(id))
		pod.Remove()
		return metrics.scrape("/metrics").sum("criserver_daemon_request_duration_seconds_count", "operation", operation)
	}
	// The first calls after a start do list.
	before := requestsAfterLookups()
	require.Positive(t, before)
	assert.Equal(t, before, requestsAfterLookups())
}

func TestImageFsInfoCountsASharedLayerOnce(t *testing.T) {
	// slack is for directories and the registry's marker, and is far less than the busybox layer that the images share.
	const own, slack = 1 << 20, 64 << 10
	for store, config := range imageStores() {
		t.Run(store, func(t *testing.T) {
			n := testbed.Use(t)
			if config.ClassicImageStore {
				n.Daemon.Reconfigure(config)
				n.Server.Reconfigure()
			}
			used := func() int64 { return int64(imageFilesystem(t, n.Client).GetUsedBytes().GetValue()) }
			pull := func() string {
				pushed, _ := imagePush(n, testbed.ImageSpec{Files: map[string]testbed.File{"/own": {Content: strings.Repeat("x", own)}}})
				return imageMustPull(t, n.Client, pushed.Ref)
			}
			pull()
			// The figure also moves while the server learns of the images that earlier tests left.
			testbed.Eventually(t, "an image adds and frees only its own layer", func() error {
				before := used()
				id := pull()
				added := used() - before
				imageRemove(t, n.Client, id)
				if left := used() - before; added < own || added > own+slack || left != 0 {
					return fmt.Errorf("a pull added %d bytes, and its removal left %d", added, left)
				}
				return nil
			})

			before := used()
			require.Greater(t, before, int64(own+4*slack), "the shared layer counts too")
			n.Server.Reconfigure()
			testbed.Eventually(t, "a new server has counted the images", func() error {
				if now := used(); now < before {
					return fmt.Errorf("it has %d bytes of %d", now, before)
				}
				return nil
			})
		})
	}
}
