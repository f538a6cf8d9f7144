package download

import "golang.org/x/sys/unix"

// buffers hold the ranges that are read ahead. They lie outside Go's heap, where the collector would leave room for
// garbage in proportion to them, and a long pull would fill it. None is ever unmapped, so none can dangle.
type buffers struct {
	size  int
	inUse int
	spare [][]byte
}

// take returns nil if the kernel has no memory to give.
func (b *buffers) take() (buffer []byte) {
	if last := len(b.spare) - 1; last >= 0 {
		buffer, b.spare = b.spare[last], b.spare[:last]
	} else if buffer, _ = unix.Mmap(-1, 0, b.size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS); buffer == nil {
		return nil
	}
	b.inUse++
	return buffer
}

func (b *buffers) put(buffer []byte) {
	b.inUse--
	b.spare = append(b.spare, buffer)
}

// freeSpare gives their pages back to the kernel.
func (b *buffers) freeSpare() {
	for _, buffer := range b.spare {
		_ = unix.Madvise(buffer, unix.MADV_DONTNEED) // It fails only for locked memory.
	}
}
