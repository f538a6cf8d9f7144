package runtime

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"syscall"

	"google.golang.org/protobuf/proto"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/cridockerd"
	"github.com/criserver/criserver/proto/statev1"
)

// fakeCRIDockerd reads the node's oldPods, less what the daemon no longer has.
type fakeCRIDockerd struct{ server *server }

func (f fakeCRIDockerd) Pending(ctx context.Context, known func(string) bool) (bool, error) {
	pods, err := f.Pods(ctx, nil, known)
	return len(pods) > 0, err
}

func (f fakeCRIDockerd) Stopped(context.Context) (err error) {
	n := f.server.rig.node
	n.with(func() {
		if n.oldServerRuns {
			err = errors.New("cri-dockerd still answers")
		}
	})
	return err
}

func (f fakeCRIDockerd) Pods(ctx context.Context, _ *backend.Facts, known func(string) bool) (pods []cridockerd.Pod, _ error) {
	inDaemon := f.server.rig.daemon.Containers()
	unknown := func(id string) bool {
		_, exists := inDaemon[id]
		return exists && !known(id)
	}
	return pods, f.server.change(ctx, "ReadOldPods", func(n *fakeNode) {
		for _, id := range slices.Sorted(maps.Keys(n.oldPods)) {
			old := n.oldPods[id]
			pod := cridockerd.Pod{ID: id, Name: old.Name, Files: old.Files, Refusal: old.Refusal}
			if !known(id) {
				pod.Record = proto.CloneOf(old.Record)
			}
			for _, record := range old.Containers {
				if unknown(record.GetId()) {
					pod.Containers = append(pod.Containers, proto.CloneOf(record))
				}
			}
			if unknown(id) || len(pod.Containers) > 0 {
				pods = append(pods, pod)
			}
		}
	})
}

func (f fakeCRIDockerd) Release(ctx context.Context, podID string) error {
	return f.server.change(ctx, "ReleaseOldPod", func(n *fakeNode) { delete(n.oldPods, podID) })
}

// runOldPod runs a pod as cri-dockerd would have.
func (r *rig) runOldPod(name string) (id string) {
	id, pid := r.daemon.RunForeign(r.t.TempDir(), "/pause")
	r.node.with(func() {
		r.node.lastLease++
		ip := fmt.Sprint("10.1.0.", r.node.lastLease)
		r.node.leases[id] = ip
		r.node.oldPods[id] = &cridockerd.Pod{Name: name, Files: map[string][]byte{resolvFile: []byte("nameserver 10.0.0.10\n")}, Record: &statev1.Pod{
			Key: id, Id: id, Adopted: true, Phase: statev1.Pod_READY, Config: podRequest(name).GetConfig(),
			HasPause: true, PauseId: id, PausePid: int64(pid), Attachment: &statev1.Attachment{Config: []byte("{}")}, Ips: []string{ip},
		}}
	})
	return id
}

// runOldContainer adds a container to such a pod. It has ended if code is not zero.
func (r *rig) runOldContainer(podID, name string, code int32) (id string) {
	id, pid := r.daemon.RunForeign(r.t.TempDir(), "sh", "-c", sleeper)
	record := &statev1.Container{
		Key: id, Id: id, PodKey: podID, PodId: podID, Adopted: true, Metadata: &runtimeapi.ContainerMetadata{Name: name},
		Phase: statev1.Container_RUNNING, Pid: int64(pid), StartedAt: now(), StopSignal: int32(syscall.SIGTERM),
	}
	if code != 0 {
		r.daemon.Exit(id, code)
		record.Phase, record.Pid, record.ExitCode, record.Reason = statev1.Container_EXITED, 0, code, "Error"
	}
	r.node.with(func() { r.node.oldPods[podID].Containers = append(r.node.oldPods[podID].Containers, record) })
	return id
}
