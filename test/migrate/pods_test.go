package migrate

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

// shared is the host path on which each locking pod has its lock and its history.
const shared = "/var/lib/migrate-test"

var lockingPods = []string{"on-node-network", "on-pod-network"}

// lockingPod writes "start", and "stop" a moment after SIGTERM. A second copy finds the lock taken, and writes "twice".
func lockingPod(name string, hostNetwork bool) string {
	return fmt.Sprintf(`apiVersion: v1
kind: Pod
metadata: {name: %[1]s}
spec:
  hostNetwork: %[2]t
  terminationGracePeriodSeconds: 300
  volumes: [{name: shared, hostPath: {path: %[3]s, type: DirectoryOrCreate}}]
  containers:
  - name: %[1]s
    image: %[4]s
    imagePullPolicy: Never
    volumeMounts: [{name: shared, mountPath: /shared}]
    command:
    - /bin/busybox
    - sh
    - -c
    - |
      exec 9>/shared/%[1]s.lock >>/shared/%[1]s
      trap 'busybox sleep 1; echo stop; exit' TERM
      /bin/flock -n 9 || echo twice
      echo start
      busybox sleep 100000 &
      wait
`, name, hostNetwork, shared, programImage)
}

const crashingPod = `apiVersion: v1
kind: Pod
metadata: {name: crashing}
spec:
  hostNetwork: true
  containers:
  - {name: crashing, image: ` + programImage + `, imagePullPolicy: Never, command: [/bin/busybox, "false"]}
`

// addCrashingPod keeps one until the test ends.
func addCrashingPod(t *testing.T) {
	writeFile(t, manifests+"crashing.yaml", crashingPod)
	t.Cleanup(func() { assert.NoError(t, os.Remove(manifests+"crashing.yaml")) })
	awaitCrash(t, oldSocket(), "")
}

// awaitCrash returns the crashing pod's latest dead container, once that is another than the given one.
func awaitCrash(t *testing.T, endpoint, former string) (id string) {
	testbed.Eventually(t, "a container to crash", func() error {
		exited, err := containers(t, endpoint, runtimeapi.ContainerState_CONTAINER_EXITED)
		if id = exited["crashing"]; id == "" || id == former {
			return cmp.Or(err, errors.New("there is no new dead container"))
		}
		return nil
	})
	return id
}

// containers returns the IDs of a server's latest containers in one state, by name.
func containers(t *testing.T, endpoint string, state runtimeapi.ContainerState) (map[string]string, error) {
	conn, err := grpc.NewClient(endpoint, grpc.WithTransportCredentials(insecure.NewCredentials()))
	require.NoError(t, err)
	defer conn.Close()
	response, err := runtimeapi.NewRuntimeServiceClient(conn).ListContainers(t.Context(), &runtimeapi.ListContainersRequest{})
	ids := map[string]string{}
	byAge := func(a, b *runtimeapi.Container) int { return cmp.Compare(a.GetCreatedAt(), b.GetCreatedAt()) }
	for _, container := range slices.SortedFunc(slices.Values(response.GetContainers()), byAge) {
		if container.GetState() == state {
			ids[container.GetMetadata().GetName()] = container.GetId()
		}
	}
	return ids, err
}

// lockers returns the container IDs of the locking pods, if all run on that server.
func lockers(t *testing.T, endpoint string) (ids []string, err error) {
	running, err := containers(t, endpoint, runtimeapi.ContainerState_CONTAINER_RUNNING)
	if err != nil {
		return nil, err
	}
	for _, name := range lockingPods {
		if running[name] == "" {
			return nil, fmt.Errorf("%s does not run on %s", name, endpoint)
		}
		ids = append(ids, running[name])
	}
	return ids, nil
}

func awaitLockers(t *testing.T, endpoint string) {
	testbed.Eventually(t, "the pods to run", func() error {
		_, err := lockers(t, endpoint)
		return err
	})
}

// requirePodsOn does not wait for the containers, since the command must have. It returns their IDs.
func requirePodsOn(t *testing.T, endpoint string) []string {
	t.Helper()
	ids, err := lockers(t, endpoint)
	require.NoError(t, err)
	for _, name := range lockingPods {
		var history []byte
		testbed.Eventually(t, name+" to take its lock", func() (err error) {
			if history, err = os.ReadFile(filepath.Join(shared, name)); !strings.HasSuffix(string(history), "start\n") {
				return fmt.Errorf("its history is %q: %w", history, err)
			}
			return nil
		})
		require.Regexp(t, `^(start\nstop\n)*start\n$`, string(history), "%s never ran twice, and was never killed", name)
	}
	leases, err := filepath.Glob("/var/lib/cni/networks/testbed/10.*")
	require.NoError(t, err)
	require.Len(t, leases, 1, "the address of each removed pod was freed")
	return ids
}

func requireRestarted(t *testing.T, before, after []string) {
	t.Helper()
	require.False(t, slices.ContainsFunc(after, func(id string) bool { return slices.Contains(before, id) }), "%q and %q", before, after)
}
