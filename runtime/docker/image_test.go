package docker

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/internal/backend"
)

func TestNamesAreQualifiedAndUnique(t *testing.T) {
	digest := "@sha256:" + strings.Repeat("a", 64)
	tags, digests := qualifyNames(
		[]string{"busybox:1", "<none>:<none>", "busybox" + digest, "a.test/b:2"},
		[]string{"busybox" + digest, "busybox:1" + digest, "<none>@<none>"})
	assert.Equal(t, []string{"a.test/b:2", "docker.io/library/busybox:1"}, tags)
	assert.Equal(t, []string{"docker.io/library/busybox" + digest}, digests)
}

func TestImageHasASizeInEveryDaemonsWords(t *testing.T) {
	for reply, size := range map[string]uint64{
		`{"Id":"sha256:1","Size":7,"VirtualSize":7,"ContainerConfig":{},"Config":{"User":"x"}}`: 7,
		`{"Id":"sha256:1","Size":7,"Config":{"User":"x"},"GraphDriver":{"Data":null}}`:          7,
		`{"Id":"sha256:1","Size":0,"Config":null,"RepoTags":null}`:                              1,
		`{"Id":"sha256:1","Size":-1}`: 1,
	} {
		b, fake := connectFake(t, "1.51")
		fake.HandleFunc("/images/a/json", func(w http.ResponseWriter, _ *http.Request) { _, _ = fmt.Fprint(w, reply) })
		image, err := b.Image(t.Context(), "a")
		require.NoError(t, err, reply)
		assert.Equal(t, "sha256:1", image.ID)
		assert.Equal(t, size, image.Size, reply)
	}
}

func TestOnlyAChangeIsProgress(t *testing.T) {
	var waiting []bool
	_, err := followPull(strings.NewReader(`
		{"status":"Pulling from library/a","id":"latest"}
		{"status":"Pulling fs layer","id":"1"}
		{"status":"Waiting","id":"1"}
		{"status":"Downloading","id":"1","progressDetail":{"current":10}}
		{"status":"Downloading","id":"1","progressDetail":{"current":10}}
		{"status":"Downloading","id":"1","progressDetail":{"current":10}}
		{"status":"Downloading","id":"1","progressDetail":{"current":20}}
		{"status":"Download complete","id":"1"}
		{"status":"Extracting","id":"1"}`), func(w bool) { waiting = append(waiting, w) }, backend.NoMeter{})
	require.NoError(t, err)
	assert.Equal(t, []bool{true, true, false, true, true, false, false}, waiting)
}

type listingMeter []string

func (m *listingMeter) Expect(bytes int64) { *m = append(*m, fmt.Sprint("expect ", bytes)) }

func (m *listingMeter) Advance(stage backend.PullStage, bytes int64) {
	*m = append(*m, fmt.Sprint(stage, " ", bytes))
}

func (m *listingMeter) Begin(stage backend.PullStage) func() {
	*m = append(*m, "begin "+string(stage))
	return func() { *m = append(*m, "end "+string(stage)) }
}

func TestMessagesBecomeStages(t *testing.T) {
	var meter listingMeter
	_, err := followPull(strings.NewReader(`
		{"status":"Pulling fs layer","id":"1"}
		{"status":"Downloading","id":"1","progressDetail":{"current":10,"total":50}}
		{"status":"Downloading","id":"1","progressDetail":{"current":30,"total":50}}
		{"status":"Download complete","id":"1"}
		{"status":"Extracting","id":"1","progressDetail":{"current":5,"total":50}}`), func(bool) {}, &meter)
	require.NoError(t, err)
	assert.Equal(t, listingMeter{
		"expect 50", "download 10", "begin download", "download 20", "download 20", "end download", "begin unpack", "end unpack",
	}, meter)
}

func TestPullFailsWithItsStream(t *testing.T) {
	for stream, want := range map[string]string{
		`{"errorDetail":{"message":"denied"}}`: "denied",
		`{"error":"denied"}`:                   "denied",
		`{"status":"Downl`:                     "unexpected EOF",
	} {
		_, err := followPull(strings.NewReader(stream), func(bool) {}, backend.NoMeter{})
		assert.ErrorContains(t, err, want)
	}
}
