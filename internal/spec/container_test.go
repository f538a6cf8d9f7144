package spec

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/criserver/criserver/internal/backend"
)

func TestImageVolumesAreIgnoredWhereTheDaemonLetsUs(t *testing.T) {
	image := &backend.Image{}
	image.Config.Volumes = map[string]struct{}{"/data": {}}
	inForce := func(ignore, forced bool) int {
		r := Resolver{options: Options{
			Settings: Settings{IgnoreImageVolumes: ignore}, Facts: func() *backend.Facts { return &backend.Facts{ForcesImageVolumes: forced} },
		}}
		return len(r.withVolumesInForce(image).Config.Volumes)
	}
	assert.Zero(t, inForce(true, false))
	assert.Equal(t, 1, inForce(false, false), "the image, which others share, is unchanged")
	assert.Equal(t, 1, inForce(true, true))
}
