package spec

import (
	"testing"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/criserver/criserver/internal/errclass"
)

func TestRlimitsFitTheNode(t *testing.T) {
	const unlimited = unix.RLIM_INFINITY
	asked := []specs.POSIXRlimit{{Type: openFiles, Soft: 1024, Hard: unlimited}, {Type: "RLIMIT_MEMLOCK", Soft: unlimited, Hard: unlimited}}
	fitted, err := RlimitCeilings{OpenFiles: 4096}.Fit(asked)
	require.NoError(t, err)
	assert.Equal(t, []specs.POSIXRlimit{{Type: openFiles, Soft: 1024, Hard: 4096}, asked[1]}, fitted)
	assert.Equal(t, uint64(unlimited), asked[0].Hard, "the setting is left as it is")

	_, err = RlimitCeilings{OpenFiles: 1000}.Fit(asked)
	require.ErrorIs(t, err, errclass.WrongState)
	require.ErrorContains(t, err, "nofile=1024 is above this node's fs.nr_open, 1000")

	_, err = RlimitCeilings{OpenFiles: 4096, Hard: map[string]uint64{openFiles: 4096, "RLIMIT_MEMLOCK": 64}}.Fit(asked)
	require.ErrorIs(t, err, errclass.WrongState)
	require.ErrorContains(t, err, "memlock cannot be above 64")
}
