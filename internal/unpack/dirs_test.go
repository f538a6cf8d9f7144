package unpack

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestDirTimesComeBackAsTheyWent(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	var times dirTimes
	var want []dirTime
	var name string
	for range 2000 {
		name = name[:random.IntN(len(name)+1)] + []string{"", "a", "/b", "é", "\xff\x00", "/long-name"}[random.IntN(6)]
		moments := []int64{0, 1, random.Int64(), math.MaxInt64}
		dir := dirTime{name, moments[random.IntN(4)], moments[random.IntN(4)]}
		times.push(dir)
		want = append(want, dir)
	}
	assert.Equal(t, want, slices.Collect(times.all))
}

func TestDirTimesOfOneTreeAreSmall(t *testing.T) {
	const count = 10_000
	var times dirTimes
	for i := range count {
		times.push(dirTime{fmt.Sprintf("usr/lib/node_modules/package-%d/lib", i), 1e18, 1e18})
	}
	assert.Less(t, len(times.differences), 12*count)
}
