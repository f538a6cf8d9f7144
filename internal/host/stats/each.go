package stats

import (
	"fmt"
	"runtime"
	"runtime/debug"
	"sync"
	"sync/atomic"
)

// mostReaders bounds the cores that one call takes from the workloads.
const mostReaders = 4

// Each measures the items side by side, since the time goes to the kernel's work on each cgroup. It keeps their order.
func Each[Item Container | Pod, Figures any](items []Item, measure func(Item) Figures) []Figures {
	figures := make([]Figures, len(items))
	var taken atomic.Int64
	var panicked atomic.Pointer[string]
	var readers sync.WaitGroup
	for range min(len(items), runtime.GOMAXPROCS(0), mostReaders) {
		readers.Go(func() {
			defer func() {
				if cause := recover(); cause != nil {
					panicked.Store(new(fmt.Sprintf("%v\n%s", cause, debug.Stack())))
				}
			}()
			for i := taken.Add(1) - 1; i < int64(len(items)); i = taken.Add(1) - 1 {
				figures[i] = measure(items[i])
			}
		})
	}
	readers.Wait()
	if cause := panicked.Load(); cause != nil {
		panic(*cause) // On the caller's goroutine it fails one call, not the server.
	}
	return figures
}
