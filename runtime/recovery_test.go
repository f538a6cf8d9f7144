package runtime

import (
	"cmp"
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend/fake"
	"github.com/criserver/criserver/internal/errclass"
)

func TestARestartChangesNoStatus(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		podID, _ := busyPod(r)
		statuses := func() *runtimeapi.PodSandboxStatusResponse {
			response, err := r.service().PodSandboxStatus(t.Context(), &runtimeapi.PodSandboxStatusRequest{PodSandboxId: podID})
			require.NoError(t, err)
			response.Timestamp = 0
			slices.SortFunc(response.ContainersStatuses, func(a, b *runtimeapi.ContainerStatus) int { return cmp.Compare(a.GetId(), b.GetId()) })
			return response
		}
		before := statuses()
		time.Sleep(time.Second)
		r.restart()
		assert.EqualExportedValues(t, before, statuses())
		r.audit()
	})
}

func TestAnExitWhileTheServerIsDownKeepsItsCodeAndTime(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		id, exitsAt := r.run(r.runPod("pod"), "app", "sleep 5; exit 3"), time.Now().Add(5*time.Second)
		r.crash()
		time.Sleep(time.Minute)
		r.start()
		r.assertExit(id, 3, "Error")
		assert.Equal(t, exitsAt.UnixNano(), r.status(id).GetFinishedAt())
	})
}

func TestARebootEndsContainersAndFreesTheirAddress(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		podID, id := busyPod(r)
		r.reboot()
		r.start()
		assert.Equal(t, notReady, r.podStatus(podID).GetState())
		assert.Equal(t, exited, r.status(id).GetState())
		assert.EqualValues(t, 255, r.status(id).GetExitCode())
		r.settle()
		assert.Empty(t, r.podStatus(podID).GetNetwork().GetIp())
		r.audit()
	})
}

func TestLostRecordsAreRebuiltSoThatThePodCanBeRemoved(t *testing.T) {
	for name, lost := range map[string][]string{
		"the pod's": {"pods/*/record"}, "the container's": {"containers/*/record"}, "both": {"pods/*/record", "containers/*/record"},
		"every directory": {"pods/*", "containers/*"},
	} {
		t.Run(name, func(t *testing.T) {
			onBoth(t, func(t *testing.T, r *rig) {
				podID := r.runPod("pod")
				id := r.run(podID, "app", "echo hello; "+stubborn)
				r.crash()
				for _, pattern := range lost {
					paths, _ := filepath.Glob(filepath.Join(r.root, pattern))
					require.Len(t, paths, 1)
					require.NoError(t, os.RemoveAll(paths[0]))
				}
				r.restart()
				r.settle()
				assert.Equal(t, running, r.status(id).GetState())
				assert.Equal(t, "app", r.status(id).GetMetadata().GetName())
				assert.Equal(t, "pod", r.podStatus(podID).GetMetadata().GetName())
				assert.Equal(t, name == "the container's", r.podStatus(podID).GetState() == ready)
				assert.Len(t, namesIn(filepath.Join(r.root, "pods")), 1, "the rebuilt record is saved")
			})
		})
	}
}

func TestAFullDiskRefusesNewWorkButNeitherHidesAnExitNorBlocksARemoval(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		podID, doomedPod := r.runPod("pod"), r.runPod("doomed")
		ending, unstarted := r.run(podID, "ending", sleeper), r.create(podID, "unstarted", sleeper)
		r.run(doomedPod, "app", sleeper)
		r.failing(syscall.ENOSPC, "SavePod", "SaveContainer")

		_, podErr := r.tryRunPod(t.Context(), "new")
		_, createErr := r.tryCreate(t.Context(), podID, "new", sleeper)
		for _, err := range []error{podErr, createErr, r.tryStart(t.Context(), unstarted), r.tryUpdate(t.Context(), ending, &runtimeapi.LinuxContainerResources{CpuShares: 9})} {
			assert.Equal(t, codes.ResourceExhausted, errclass.Code(err))
		}
		assert.Equal(t, created, r.status(unstarted).GetState())
		require.NoError(t, r.tryRemovePod(t.Context(), doomedPod))

		r.daemon.Exit(ending, 3)
		r.settle()
		r.assertExit(ending, 3, "Error")
		assert.False(t, r.daemon.Containers()[ending].Released, "only the daemon would remember the exit after a crash")

		r.intercept(nil)
		r.settle()
		r.audit()
	})
}

func TestAPodWhoseUndoFailsIsListedUntilItIsUndone(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		r.intercept(func(_ context.Context, call string, do func() error) error {
			switch call {
			case "CNIAdd":
				return errors.Join(do(), errors.New("the second plugin failed"))
			case "CNIDel":
				return errors.New("so does its DEL")
			}
			return do()
		})
		_, err := r.tryRunPod(t.Context(), "pod")
		require.ErrorContains(t, err, "the second plugin failed")
		r.auditRecords()
		r.restart()
		require.Len(t, r.pods(), 1, "it still holds an address")
		assert.Equal(t, notReady, r.pods()[0].GetState())

		r.intercept(nil)
		id := r.runPod("pod") // It does not hold the name.
		r.settle()
		require.Len(t, r.pods(), 1)
		assert.Equal(t, id, r.pods()[0].GetId())
	})
}

func TestAContainerThatIsBeingRemovedIsNotHandedToARetry(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		podID := r.runPod("pod")
		old := r.create(podID, "app", sleeper)
		r.failing(errors.New("device or resource busy"), "Remove")
		require.Error(t, r.tryRemove(t.Context(), old))
		r.restart()
		assert.NotEqual(t, old, r.create(podID, "app", sleeper))
	})
}

func TestStateOfAnotherBackendIsRefused(t *testing.T) {
	on(t, fake.Docker, func(t *testing.T, r *rig) {
		r.runPod("pod")
		options := r.service().options
		options.Backend = fake.NewDaemon(fake.Containerd).NewBackend(nil)
		_, err := newService(options, r.service().system)
		assert.ErrorContains(t, err, "holds pods that run on docker")
	})
}

func TestARemovalThatFailedIsFinishedByTheNextServer(t *testing.T) {
	onBoth(t, func(t *testing.T, r *rig) {
		podID, _ := busyPod(r)
		require.NoError(t, r.tryStopPod(t.Context(), podID))
		r.failing(errors.New("device or resource busy"), "Remove")
		require.Error(t, r.tryRemovePod(t.Context(), podID))
		r.crash()
		r.intercept(nil)
		r.restart()
		assert.Empty(t, r.pods())
	})
}
