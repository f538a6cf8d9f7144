package contract

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

// usualCapabilities is the set that Docker, containerd and Kubernetes' documentation agree on.
const usualCapabilities = 0xa80425fb

func capabilityMask(bits uint64) string { return fmt.Sprintf("%016x", bits) }

func nodeCapabilities(t *testing.T) uint64 {
	t.Helper()
	bits, err := strconv.ParseUint(procStatus(trimmedFile(t, "/proc/self/status"))["CapBnd"], 16, 64)
	require.NoError(t, err)
	return bits
}

// grantableCapabilities leaves out those that Linux 5.8 split from CAP_SYS_ADMIN where Docker is too old to know them.
func grantableCapabilities(t *testing.T, n *testbed.Node) uint64 {
	t.Helper()
	if n.DockerAPIBefore(42) {
		return nodeCapabilities(t) &^ (1<<unix.CAP_PERFMON | 1<<unix.CAP_BPF | 1<<unix.CAP_CHECKPOINT_RESTORE)
	}
	return nodeCapabilities(t)
}

func localProfile(ref string) *runtimeapi.SecurityProfile {
	return &runtimeapi.SecurityProfile{ProfileType: runtimeapi.SecurityProfile_Localhost, LocalhostRef: ref}
}

// withSeccomp replaces the profile: a merge cannot set RuntimeDefault, which is the zero value.
func withSeccomp(profile *runtimeapi.SecurityProfile) testbed.ContainerOption {
	return func(config *runtimeapi.ContainerConfig) { config.Linux.SecurityContext.Seccomp = profile }
}

// mountFlagsIn returns the per-mount options of the topmost mount at a path in a container.
func mountFlagsIn(c *testbed.Container, path string) (flags []string) {
	for line := range strings.Lines(c.Sh("cat /proc/self/mountinfo")) {
		if fields := strings.Fields(line); fields[4] == path {
			flags = strings.Split(fields[5], ",")
		}
	}
	return flags
}

func TestSecurityCapabilities(t *testing.T) {
	n := useInParallel(t)
	pod := n.RunPod()
	for want, asked := range map[uint64]*runtimeapi.Capability{
		usualCapabilities: nil,
		usualCapabilities&^(1<<unix.CAP_NET_RAW) | 1<<unix.CAP_NET_ADMIN | 1<<unix.CAP_IPC_LOCK: {
			AddCapabilities: []string{"NET_ADMIN", "cap_ipc_lock"}, DropCapabilities: []string{"NET_RAW"},
		},
		0:                              {DropCapabilities: []string{"ALL"}},
		1 << unix.CAP_NET_BIND_SERVICE: {AddCapabilities: []string{"NET_BIND_SERVICE"}, DropCapabilities: []string{"all"}},
		grantableCapabilities(t, n) &^ (1 << unix.CAP_CHOWN): {AddCapabilities: []string{"ALL"}, DropCapabilities: []string{"CHOWN"}},
	} {
		assertProcessAndExec(t, n, pod.Start(withSecurity(&containerSecurity{Capabilities: asked})), map[string]string{
			"CapEff": capabilityMask(want), "CapBnd": capabilityMask(want), "CapInh": capabilityMask(0), "CapAmb": capabilityMask(0),
		})
	}
	assertProcessAndExec(t, n, pod.Start(withSecurity(&containerSecurity{RunAsUser: int64Value(1000)})), map[string]string{
		"CapEff": capabilityMask(0), "CapBnd": capabilityMask(usualCapabilities),
	})

	bpf := withSecurity(&containerSecurity{Capabilities: &runtimeapi.Capability{AddCapabilities: []string{"BPF"}}})
	if n.DockerAPIBefore(42) {
		assertRefusal(t, createError(pod, bpf), codes.Unimplemented, "CAP_BPF", "Docker 23")
	} else {
		assertProcessAndExec(t, n, pod.Start(bpf), map[string]string{"CapEff": capabilityMask(usualCapabilities | 1<<unix.CAP_BPF)})
	}

	ambient := withSecurity(&containerSecurity{RunAsUser: int64Value(1000), Capabilities: &runtimeapi.Capability{AddAmbientCapabilities: []string{"NET_ADMIN"}}})
	if testbed.IsDocker() {
		assertRefusal(t, createError(pod, ambient), codes.Unimplemented, "add_ambient_capabilities", "containerd")
		return
	}
	assertProcessAndExec(t, n, pod.Start(ambient), map[string]string{
		"CapEff": capabilityMask(1 << unix.CAP_NET_ADMIN), "CapAmb": capabilityMask(1 << unix.CAP_NET_ADMIN),
	})
}

func TestSecurityPrivileged(t *testing.T) {
	n := useInParallel(t)
	pod := n.RunPod(withPodSecurity(&sandboxSecurity{Privileged: true}))
	filtered := withSeccomp(&runtimeapi.SecurityProfile{})

	c := pod.Start(filtered, withSecurity(&containerSecurity{Privileged: true}))
	assertProcessAndExec(t, n, c, map[string]string{"CapEff": capabilityMask(grantableCapabilities(t, n)), "Seccomp": "0"})
	assert.Contains(t, mountFlagsIn(c, "/sys"), "rw")
	assert.Empty(t, mountFlagsIn(c, "/proc/sys"))
	assert.Empty(t, mountFlagsIn(c, "/sys/firmware"))
	assert.Zero(t, c.Exec("test", "-c", "/dev/kmsg").ExitCode, "it has the node's devices")

	neighbour := pod.Start(filtered)
	assertProcessAndExec(t, n, neighbour, map[string]string{"CapEff": capabilityMask(usualCapabilities), "Seccomp": "2"})
	assert.Contains(t, mountFlagsIn(neighbour, "/sys"), "ro")
	assert.Contains(t, mountFlagsIn(neighbour, "/proc/sys"), "ro")
	assert.NotZero(t, neighbour.Exec("test", "-e", "/dev/kmsg").ExitCode)
}

func TestSecurityReadOnlyRootAndPaths(t *testing.T) {
	n := useInParallel(t)
	pod := n.RunPod()
	image := testbed.Image(n.Registry.Push("guarded:paths", testbed.ImageSpec{Files: map[string]testbed.File{
		"/secret": {Content: "hidden"}, "/secrets/key": {Content: "hidden"}, "/fixed/file": {Content: "fixed"},
	}}).Ref)

	locked := pod.Start(testbed.Mount(t.TempDir(), "/data"), withSecurity(&containerSecurity{ReadonlyRootfs: true, NoNewPrivs: true}))
	assertProcessAndExec(t, n, locked, map[string]string{"NoNewPrivs": "1"})
	for _, path := range []string{"/file", "/etc/resolv.conf", "/etc/hostname"} {
		assert.Contains(t, locked.Exec("touch", path).Stderr, "Read-only file system", path)
	}
	locked.Sh("touch /data/file /dev/shm/file")

	guarded := pod.Start(image, withSecurity(&containerSecurity{MaskedPaths: []string{"/secret", "/secrets", "/absent"}, ReadonlyPaths: []string{"/fixed"}}))
	assertProcessAndExec(t, n, guarded, map[string]string{"NoNewPrivs": "0"})
	assert.Equal(t, "fixed", guarded.Sh("touch /file; cat /secret /fixed/file; ls /secrets"))
	assert.Contains(t, guarded.Exec("touch", "/fixed/file").Stderr, "Read-only file system")
}

// kubelet asks for procMount: Unmasked with empty lists.
func TestSecurityEmptyPathLists(t *testing.T) {
	c := useInParallel(t).RunPod().Start(func(config *runtimeapi.ContainerConfig) {
		config.Linux.SecurityContext.MaskedPaths, config.Linux.SecurityContext.ReadonlyPaths = nil, nil
	})
	assert.Empty(t, mountFlagsIn(c, "/proc/sys"))
	assert.Empty(t, mountFlagsIn(c, "/sys/firmware"))
}

func TestSecuritySeccomp(t *testing.T) {
	n := useInParallel(t)
	pod := n.RunPod()
	dir := directoryWith(t, map[string]string{
		"no mkdir.json": `{"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [{"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO"}]}`,
		"broken.json":   "{", "empty.json": "{}",
	})
	noMkdir := filepath.Join(dir, "no mkdir.json")

	assertProcessAndExec(t, n, pod.Start(withSeccomp(&runtimeapi.SecurityProfile{ProfileType: runtimeapi.SecurityProfile_Unconfined})), map[string]string{"Seccomp": "0"})
	standard := pod.Start(withSeccomp(&runtimeapi.SecurityProfile{ProfileType: runtimeapi.SecurityProfile_RuntimeDefault}))
	assertProcessAndExec(t, n, standard, map[string]string{"Seccomp": "2"})
	standard.Sh("mkdir /made")
	assert.Contains(t, standard.Exec("unshare", "-U", "true").Stderr, "Operation not permitted")

	for _, asked := range []*containerSecurity{
		{Seccomp: localProfile(noMkdir)},
		{SeccompProfilePath: "localhost/" + noMkdir}, // Older clients still send it.
	} {
		c := pod.Start(withSeccomp(nil), withSecurity(asked), testbed.Shell("mkdir /made; echo tried; exec sleep 86400"))
		c.WaitOutput("tried")
		c.WaitOutput("Operation not permitted")
		assert.Contains(t, c.Exec("mkdir", "/made").Stderr, "Operation not permitted")
	}

	for _, name := range []string{"missing.json", "broken.json", "empty.json"} {
		profile := localProfile(filepath.Join(dir, name))
		assertRefusal(t, createError(pod, withSeccomp(profile)), codes.InvalidArgument, "seccomp", name)
		assertRefusal(t, runPodError(n.Client, withPodSecurity(&sandboxSecurity{Seccomp: profile})), codes.InvalidArgument, "seccomp", name)
	}
}

func TestSecurityAppArmor(t *testing.T) {
	n := useInParallel(t)
	pod := n.RunPod()
	with := func(profile *runtimeapi.SecurityProfile) testbed.ContainerOption {
		return withSecurity(&containerSecurity{Apparmor: profile})
	}
	unconfined := pod.Start(with(&runtimeapi.SecurityProfile{ProfileType: runtimeapi.SecurityProfile_Unconfined}))
	if enabled, _ := os.ReadFile("/sys/module/apparmor/parameters/enabled"); string(enabled) != "Y\n" {
		for _, profile := range []*runtimeapi.SecurityProfile{{ProfileType: runtimeapi.SecurityProfile_RuntimeDefault}, localProfile("any")} {
			assertRefusal(t, createError(pod, with(profile)), codes.Unimplemented, "apparmor")
			assertRefusal(t, runPodError(n.Client, withPodSecurity(&sandboxSecurity{Apparmor: profile})), codes.Unimplemented, "apparmor")
		}
		return
	}

	const profiles = "cat /proc/1/attr/current /proc/self/attr/current"
	// Newer distributions give runc a profile that only names it, and its children inherit that.
	assert.Regexp(t, `^((unconfined|runc \(unconfined\))\n){2}$`, unconfined.Sh(profiles))
	for _, profile := range []*runtimeapi.SecurityProfile{nil, {ProfileType: runtimeapi.SecurityProfile_RuntimeDefault}} {
		assert.Regexp(t, `^(\w+-default \(enforce\)\n){2}$`, pod.Start(with(profile)).Sh(profiles))
	}

	const name = "criserver-contract"
	assertRefusal(t, createError(pod, with(localProfile(name))), codes.InvalidArgument, "apparmor", name)
	source := filepath.Join(directoryWith(t, map[string]string{
		name: "profile " + name + " flags=(attach_disconnected) {\n  file,\n  signal,\n  ptrace,\n  unix,\n  deny /denied w,\n}\n",
	}), name)
	n.MustRun("apparmor_parser", "--replace", source)
	t.Cleanup(func() { n.MustRun("apparmor_parser", "--remove", source) })
	c := pod.Start(with(localProfile(name)))
	assert.Equal(t, strings.Repeat(name+" (enforce)\n", 2), c.Sh("touch /allowed && "+profiles))
	assert.Contains(t, c.Exec("touch", "/denied").Stderr, "Permission denied")
}

// Manifests written for SELinux nodes also run on others, where a label has no meaning.
func TestSecuritySELinuxOptions(t *testing.T) {
	n := useInParallel(t)
	options := &runtimeapi.SELinuxOption{Level: "s0:c4,c5"}
	c := n.RunPod(withPodSecurity(&sandboxSecurity{SelinuxOptions: options})).Start(withSecurity(&containerSecurity{SelinuxOptions: options}),
		withMounts(&runtimeapi.Mount{HostPath: directoryWith(t, map[string]string{"file": "readable"}), ContainerPath: "/data", SelinuxRelabel: true}))
	assert.Equal(t, "readable", c.Sh("cat /data/file"))
	if _, err := os.Stat("/sys/fs/selinux/enforce"); err == nil {
		assert.Contains(t, c.Sh("cat /proc/self/attr/current"), options.GetLevel())
	}
}
