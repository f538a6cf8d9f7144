package fake_test

import (
	"testing"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/backend/backendtest"
	"github.com/criserver/criserver/internal/backend/fake"
)

func TestContract(t *testing.T) {
	for _, kind := range fake.Kinds {
		t.Run(string(kind), func(t *testing.T) {
			daemon := fake.NewDaemon(kind)
			t.Cleanup(daemon.Reboot)
			backendtest.Run(t, backendtest.Subject{
				New:   func(*testing.T) backendtest.Backend { return daemon.NewBackend(nil) },
				Owner: "owner", Image: "registry.example/shell:1", PauseImage: "registry.example/pause:1",
				Commands: func(_ *testing.T, ref backend.Ref) int { return daemon.Containers()[ref.ID].Execs },
				SetDown:  func(_ *testing.T, down bool) { daemon.SetDown(down) },
			})
		})
	}
}
