package testbed

import (
	"errors"
	"fmt"
	"testing"
	"time"
)

// Patience is how long the testbed waits for anything. It suits a loaded or emulated machine.
const Patience = 2 * time.Minute

// Eventually retries check until it returns nil, and fails the test with its last error after [Patience].
func Eventually(t testing.TB, what string, check func() error) {
	t.Helper()
	if err := poll(check); err != nil {
		t.Fatalf("waiting for %s: %v", what, err)
	}
}

// finalError ends a poll at once, where waiting cannot help.
type finalError struct{ error }

func poll(check func() error) error {
	deadline := time.Now().Add(Patience)
	for pause := 5 * time.Millisecond; ; pause = min(pause*3/2, 250*time.Millisecond) {
		err := check()
		if err == nil {
			return nil
		}
		if final, ok := errors.AsType[finalError](err); ok {
			return final.error
		}
		if time.Now().After(deadline) {
			return fmt.Errorf("gave up after %s: %w", Patience, err)
		}
		time.Sleep(pause)
	}
}
