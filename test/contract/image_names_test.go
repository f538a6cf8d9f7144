package contract

import (
	"testing"

	"github.com/stretchr/testify/assert"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

func imageWithSeveralDigests(t *testing.T) {
	n := testbed.Use(t)
	first, repository := imagePush(n, testbed.ImageSpec{Scratch: true})
	second := n.Registry.Variant(first, repository+":second")
	ids := map[string]string{}
	for _, pushed := range []testbed.PushedImage{first, second} {
		ids[pushed.Ref] = imageMustPull(t, n.Client, pushed.Ref)
	}
	pod := n.RunPod()
	for _, pushed := range []testbed.PushedImage{first, second} {
		id, digested := ids[pushed.Ref], testbed.RegistryHost+"/"+repository+"@"+pushed.Digest
		assert.Equal(t, id, imageMustPull(t, n.Client, digested), "CRI wants a pull to answer with the image's ID")
		for _, c := range []struct{ image, userSpecified, name string }{
			{digested, "", digested},
			{id, pushed.Ref + "@" + pushed.Digest, digested},
			{id, pushed.Ref, pushed.Ref},
			{digested, "elsewhere.test/renamed:1", digested},
		} {
			status := pod.Create(func(config *runtimeapi.ContainerConfig) {
				config.Image = &runtimeapi.ImageSpec{Image: c.image, UserSpecifiedImage: c.userSpecified}
			}).Status()
			assert.Equal(t, digested, status.GetImageRef(), "%+v", c)
			assert.Equal(t, c.name, status.GetImage().GetImage(), "%+v", c)
			assert.Equal(t, id, status.GetImageId(), "%+v", c)
		}
	}
}
