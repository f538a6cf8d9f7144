package stats

import (
	"fmt"
	"runtime"
	"runtime/debug"
	"sync"
	"sync/atomic"
)

// maxReaders bounds the cores that one call takes from the workloads.
const maxReaders = 4

// Each measures the items in parallel, since most of the time is the kernel's work on each cgroup. It keeps their order.
func Each[Item Container | Pod, Figures any](items []Item, measure func(Item) Figures) []Figures {
	figures := make([]Figures, len(items))
	var taken atomic.Int64
	var panicked atomic.Pointer[string]
	var readers sync.WaitGroup
	for range min(len(items), runtime.GOMAXPROCS(0), maxReaders) {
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
		panic(*cause) // The RPC's recovery covers only the caller's goroutine. In a reader, the panic would end the server.
	}
	return figures
}
