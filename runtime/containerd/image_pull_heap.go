package containerd

import (
	"runtime/debug"
	"sync"
)

// pullGCPercent replaces GOGC while a pull runs. Go lets the heap grow by that share of what is live, and a pull's
// buffers are much of what is live. They hold no pointers, so collecting more often costs little.
const pullGCPercent = 10

// tightHeap counts the pulls of the whole process, whose collector it is.
var tightHeap heapSetting

type heapSetting struct {
	mu           sync.Mutex
	pulls, usual int
}

func (h *heapSetting) enter() {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.pulls++; h.pulls > 1 {
		return
	}
	// An operator's lower setting stands, and so does "off", which is below zero.
	if h.usual = debug.SetGCPercent(pullGCPercent); h.usual < pullGCPercent {
		debug.SetGCPercent(h.usual)
	}
}

func (h *heapSetting) leave() {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.pulls--; h.pulls == 0 {
		debug.SetGCPercent(h.usual)
	}
}
