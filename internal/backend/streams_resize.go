package backend

import "context"

// FollowResizes calls resize with each new size of the client's terminal, until the sizes or ctx end.
func (s Streams) FollowResizes(ctx context.Context, resize func(TerminalSize)) {
	for {
		select {
		case <-ctx.Done():
			return
		case size, open := <-s.Resize:
			if !open {
				return
			}
			resize(size)
		}
	}
}
