package contract

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"google.golang.org/grpc/codes"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

func processIDs(uid, gid int64, groups []int64) map[string]string {
	return map[string]string{
		"Uid":    fmt.Sprint(uid, uid, uid, uid),
		"Gid":    fmt.Sprint(gid, gid, gid, gid),
		"Groups": strings.Trim(fmt.Sprint(slices.Sorted(slices.Values(groups))), "[]"),
	}
}

func TestSecurityUserAndGroups(t *testing.T) {
	n := useInParallel(t)
	pod := n.RunPod()
	push := func(tag, user string) string {
		return n.Registry.Push("accounts:"+tag, testbed.ImageSpec{Config: testbed.ImageConfig{User: user}, Files: map[string]testbed.File{
			"/etc/passwd": {Content: "root:x:0:0::/root:/bin/sh\nalice:x:1000:1001::/home/alice:/bin/sh\n"},
			"/etc/group":  {Content: "root:x:0:\nwheel:x:10:root\nalice:x:1001:\nteam:x:5000:bob,alice\n"},
		}}).Ref
	}
	root, alice := push("root", ""), push("alice", "alice")
	const strict = runtimeapi.SupplementalGroupsPolicy_Strict
	for _, test := range []struct {
		image    string
		asked    *containerSecurity
		uid, gid int64
		groups   []int64
	}{
		{root, &containerSecurity{}, 0, 0, []int64{0, 10}},
		{root, &containerSecurity{SupplementalGroupsPolicy: strict}, 0, 0, []int64{0}},
		{root, &containerSecurity{RunAsUser: int64Value(4242)}, 4242, 0, []int64{0}},
		{root, &containerSecurity{RunAsUser: int64Value(1000), SupplementalGroups: []int64{60}}, 1000, 1001, []int64{60, 1001, 5000}},
		{root, &containerSecurity{RunAsUser: int64Value(1000), SupplementalGroups: []int64{60}, SupplementalGroupsPolicy: strict}, 1000, 1001, []int64{60, 1001}},
		{root, &containerSecurity{RunAsUser: int64Value(1000), RunAsGroup: int64Value(0)}, 1000, 0, []int64{0, 5000}},
		{root, &containerSecurity{RunAsUsername: "alice", RunAsGroup: int64Value(77)}, 1000, 77, []int64{77, 5000}},
		{root, &containerSecurity{RunAsUsername: "alice", SupplementalGroupsPolicy: strict}, 1000, 1001, []int64{1001}},
		{alice, &containerSecurity{}, 1000, 1001, []int64{1001, 5000}},
		{alice, &containerSecurity{RunAsUser: int64Value(0)}, 0, 0, []int64{0, 10}},
		{push("team", "alice:team"), &containerSecurity{}, 1000, 5000, []int64{5000}},
	} {
		c := pod.Start(testbed.Image(test.image), withSecurity(test.asked))
		assertProcessAndExec(t, n, c, processIDs(test.uid, test.gid, test.groups))
		reported := c.Status().GetUser().GetLinux()
		assert.Equal(t, processIDs(test.uid, test.gid, test.groups), processIDs(reported.GetUid(), reported.GetGid(), reported.GetSupplementalGroups()),
			"the status, given %v", test.asked)
	}
	assert.True(t, runtimeStatus(t, n.Client).GetFeatures().GetSupplementalGroupsPolicy())
	assertRefusal(t, createError(pod, withSecurity(&containerSecurity{RunAsUsername: "mallory"})), codes.InvalidArgument, "run_as_username", "mallory")
}

func TestSecurityOfThePauseProcess(t *testing.T) {
	n := useInParallel(t)
	pod := n.RunPod(testbed.PodPID(runtimeapi.NamespaceMode_POD), withPodSecurity(&sandboxSecurity{
		RunAsUser: int64Value(1234), RunAsGroup: int64Value(4321), SupplementalGroups: []int64{9},
	}))
	want := processIDs(1234, 4321, []int64{9, 4321})
	want["Seccomp"], want["NoNewPrivs"], want["CapBnd"] = "2", "1", capabilityMask(0)
	assert.Subset(t, procStatus(pod.RunToExit(testbed.Command("cat", "/proc/1/status")).Stdout), want)
}

func TestSecurityGroupWithoutAUserLeavesNothingBehind(t *testing.T) {
	n := testbed.Use(t)
	pod := n.RunPod()
	n.Pull(testbed.BusyboxImage)
	traces, inDaemon := nodeTraces(t, n), containersInDaemon(n, pod.Config)

	podConfig, config := n.PodConfig(), pod.ContainerConfig()
	for _, group := range []int64{0, 1002} {
		podConfig.Linux.SecurityContext.RunAsGroup, config.Linux.SecurityContext.RunAsGroup = int64Value(group), int64Value(group)
		_, err := n.TryRunPod(podConfig, "")
		assertRefusal(t, err, codes.InvalidArgument, "RunAsGroup", "RunAsUser")
		_, err = pod.TryCreate(config)
		assertRefusal(t, err, codes.InvalidArgument, "RunAsGroup", "RunAsUser", "RunAsUsername")
	}
	assert.Empty(t, listedPodIDs(t, n.Client, &runtimeapi.PodSandboxFilter{LabelSelector: podConfig.GetLabels()}))
	assert.Empty(t, listedContainerIDs(t, n.Client, &runtimeapi.ContainerFilter{PodSandboxId: pod.ID}))
	assert.Empty(t, containersInDaemon(n, podConfig))
	assert.Equal(t, inDaemon, containersInDaemon(n, pod.Config))
	assert.Subset(t, traces, nodeTraces(t, n))

	podConfig.Linux.SecurityContext.RunAsUser, config.Linux.SecurityContext.RunAsUser = int64Value(1001), int64Value(1001)
	_, err := n.TryRunPod(podConfig, "")
	assert.NoError(t, err, "the pod's name is still free")
	_, err = pod.TryCreate(config)
	assert.NoError(t, err, "the container's name is still free")
}
