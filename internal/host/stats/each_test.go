package stats

import (
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestEachKeepsTheOrder(t *testing.T) {
	containers, want := []Container{}, []string{}
	for i := range 100 {
		assert.Equal(t, want, Each(containers, func(c Container) string { return c.PodID }))
		containers, want = append(containers, Container{PodID: strconv.Itoa(i)}), append(want, strconv.Itoa(i))
	}
}

func TestEachPanicsOnItsCallersGoroutine(t *testing.T) {
	assert.Panics(t, func() { Each(make([]Container, 10), func(c Container) string { return c.Status.Id }) })
}
