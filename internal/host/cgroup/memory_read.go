package cgroup

// Memory is a group's use of memory, in bytes, and its page faults.
type Memory struct {
	Usage, RSS, Cache       uint64
	InactiveFile            uint64
	MappedFile, Dirty       uint64
	PageFaults, MajorFaults uint64
	Limit                   Limit
	// Swap and SwapLimit count swap alone, and are meaningful only with HasSwap.
	HasSwap   bool
	Swap      uint64
	SwapLimit Limit
}

// WorkingSet is the memory that the kernel cannot readily reclaim.
func (m Memory) WorkingSet() uint64 { return m.Usage - min(m.InactiveFile, m.Usage) }

// Memory reads the memory use of the group and those below it.
func (g Group) Memory() (Memory, error) {
	if g.unified() {
		return g.memoryV2()
	}
	return g.memoryV1()
}

func (g Group) memoryV1() (m Memory, err error) {
	if m.Usage, err = g.number("memory", "memory.usage_in_bytes"); err != nil {
		return Memory{}, err
	}
	m.Limit, m.SwapLimit = g.limit("memory", "memory.limit_in_bytes"), Unlimited
	// memory.stat has hierarchical_memsw_limit only where the kernel accounts for swap.
	var inheritedSwapLimit uint64
	err = g.fields("memory", "memory.stat",
		field{"total_rss", &m.RSS}, field{"total_cache", &m.Cache}, field{"total_inactive_file", &m.InactiveFile},
		field{"total_mapped_file", &m.MappedFile}, field{"total_dirty", &m.Dirty}, field{"total_swap", &m.Swap},
		field{"total_pgfault", &m.PageFaults}, field{"total_pgmajfault", &m.MajorFaults},
		field{"hierarchical_memsw_limit", &inheritedSwapLimit})
	m.HasSwap = inheritedSwapLimit > 0
	if m.HasSwap && m.Limit != Unlimited {
		if both := g.limit("memory", "memory.memsw.limit_in_bytes"); both != Unlimited {
			m.SwapLimit = both - min(m.Limit, both)
		}
	}
	return m, err
}

func (g Group) memoryV2() (m Memory, err error) {
	if m.Usage, err = g.number("memory", "memory.current"); err != nil {
		return Memory{}, err
	}
	m.Limit, m.SwapLimit = g.limit("memory", "memory.max"), Unlimited
	if swap, err := g.number("memory", "memory.swap.current"); err == nil {
		m.HasSwap, m.Swap, m.SwapLimit = true, swap, g.limit("memory", "memory.swap.max")
	}
	err = g.fields("memory", "memory.stat",
		field{"anon", &m.RSS}, field{"file", &m.Cache}, field{"inactive_file", &m.InactiveFile},
		field{"file_mapped", &m.MappedFile}, field{"file_dirty", &m.Dirty},
		field{"pgfault", &m.PageFaults}, field{"pgmajfault", &m.MajorFaults})
	return m, err
}

// MemoryDetail is the rest of a group's memory figures. What the kernel lacks is zero.
type MemoryDetail struct {
	Peak, Kernel, Reservation uint64
	// LimitHits counts the times that usage reached the limit.
	LimitHits uint64
	OOMKills  uint64
}

// MemoryDetail reads the figures that only metrics need.
func (g Group) MemoryDetail() MemoryDetail {
	var m MemoryDetail
	if !g.unified() {
		m.Peak = g.optional("memory", "memory.max_usage_in_bytes")
		m.Kernel = g.optional("memory", "memory.kmem.usage_in_bytes")
		m.Reservation = g.limit("memory", "memory.soft_limit_in_bytes").OrZero()
		m.LimitHits = g.optional("memory", "memory.failcnt")
		m.OOMKills, _ = g.OOMKills()
		return m
	}
	m.Peak = g.optional("memory", "memory.peak")
	m.Reservation = g.limit("memory", "memory.min").OrZero()
	_ = g.fields("memory", "memory.stat", field{"kernel", &m.Kernel})
	_ = g.fields("memory", "memory.events", field{"max", &m.LimitHits}, field{"oom_kill", &m.OOMKills})
	return m
}

// OOMKills returns how many of the group's processes the kernel has killed for lack of memory.
func (g Group) OOMKills() (uint64, error) {
	file := "memory.oom_control"
	if g.unified() {
		file = "memory.events"
	}
	var kills uint64
	err := g.fields("memory", file, field{"oom_kill", &kills})
	return kills, err
}

// OOMKillsIn is OOMKills for the memory cgroup in this directory.
func OOMKillsIn(dir string, unified bool) (uint64, error) {
	controller := "memory"
	if unified {
		controller = unifiedKey
	}
	return Group{dirs: map[string]string{controller: dir}}.OOMKills()
}
