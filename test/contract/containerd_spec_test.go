package contract

import (
	"encoding/json"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	specs "github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/test/testbed"
)

type (
	containerdPodSecurity = runtimeapi.LinuxSandboxSecurityContext
	containerdSecurity    = runtimeapi.LinuxContainerSecurityContext
)

func containerdSecured(change func(*containerdSecurity)) testbed.ContainerOption {
	return func(config *runtimeapi.ContainerConfig) { change(config.GetLinux().GetSecurityContext()) }
}

func containerdPodSecured(change func(*containerdPodSecurity)) testbed.PodOption {
	return func(config *runtimeapi.PodSandboxConfig) { change(config.GetLinux().GetSecurityContext()) }
}

// containerdWithPlugin turns containerd's CRI plugin on beside the server, and returns its client.
func containerdWithPlugin(n *testbed.Node, serverFlags ...string) *testbed.Client {
	n.Server.Reconfigure(append(serverFlags, "--allow-other-cri-pods")...)
	n.Containerd.Reconfigure(testbed.DaemonConfig{CRIPlugin: true})
	plugin := n.Connect(testbed.ContainerdSocket)
	plugin.WaitReady()
	return plugin
}

type containerdRecord struct {
	Labels map[string]string
	Spec   *specs.Spec
}

func containerdRecordOf(t *testing.T, n *testbed.Node, id string) containerdRecord {
	t.Helper()
	var record containerdRecord
	require.NoError(t, json.Unmarshal([]byte(n.Ctr("containers", "info", id)), &record))
	return record
}

type containerdSpecCase struct {
	pod       []testbed.PodOption
	container []testbed.ContainerOption
	// userNamespace cases need the latest stack.
	userNamespace bool
}

func containerdSpecCases(t *testing.T, n *testbed.Node) map[string]containerdSpecCase {
	t.Helper()
	dir := t.TempDir()
	profile := filepath.Join(dir, "profile.json")
	require.NoError(t, os.WriteFile(profile, []byte(`{"defaultAction":"SCMP_ACT_ALLOW","syscalls":[{"names":["mkdir"],"action":"SCMP_ACT_ERRNO"}]}`), 0o600))
	withVolume := n.Registry.Push("spec-volume:1", testbed.ImageSpec{Config: testbed.ImageConfig{
		Volumes: map[string]struct{}{"/data": {}}, User: "33", WorkingDir: "/tmp", Env: []string{"PATH=/bin", "FROM=image"},
	}})
	security := func(change func(*containerdSecurity)) containerdSpecCase {
		return containerdSpecCase{container: []testbed.ContainerOption{containerdSecured(change)}}
	}
	config := func(change testbed.ContainerOption) containerdSpecCase {
		return containerdSpecCase{container: []testbed.ContainerOption{change}}
	}
	defaultSeccomp := &runtimeapi.SecurityProfile{ProfileType: runtimeapi.SecurityProfile_RuntimeDefault}
	return map[string]containerdSpecCase{
		"best effort": {},
		"restricted": security(func(s *containerdSecurity) {
			s.RunAsUser, s.RunAsGroup, s.SupplementalGroups = &runtimeapi.Int64Value{Value: 1000}, &runtimeapi.Int64Value{Value: 2000}, []int64{3000}
			s.NoNewPrivs, s.ReadonlyRootfs, s.Seccomp = true, true, defaultSeccomp
			s.Capabilities = &runtimeapi.Capability{DropCapabilities: []string{"ALL"}, AddCapabilities: []string{"NET_BIND_SERVICE"}}
		}),
		"user by name":    security(func(s *containerdSecurity) { s.RunAsUsername = "www-data" }),
		"default seccomp": security(func(s *containerdSecurity) { s.Seccomp = defaultSeccomp }),
		"added capabilities": security(func(s *containerdSecurity) {
			s.Seccomp = defaultSeccomp
			s.Capabilities = &runtimeapi.Capability{AddCapabilities: []string{"SYS_ADMIN"}, DropCapabilities: []string{"NET_RAW"}}
		}),
		"localhost seccomp": security(func(s *containerdSecurity) {
			s.Seccomp = &runtimeapi.SecurityProfile{ProfileType: runtimeapi.SecurityProfile_Localhost, LocalhostRef: profile}
		}),
		"unmasked proc": security(func(s *containerdSecurity) { s.MaskedPaths, s.ReadonlyPaths = nil, nil }),
		"privileged": {
			pod:       []testbed.PodOption{containerdPodSecured(func(s *containerdPodSecurity) { s.Privileged = true })},
			container: []testbed.ContainerOption{containerdSecured(func(s *containerdSecurity) { s.Privileged = true })},
		},
		"shared PID namespace": {pod: []testbed.PodOption{testbed.PodPID(runtimeapi.NamespaceMode_POD)}},
		"host namespaces": {pod: []testbed.PodOption{testbed.HostNetwork, containerdPodSecured(func(s *containerdPodSecurity) {
			s.NamespaceOptions.Pid, s.NamespaceOptions.Ipc = runtimeapi.NamespaceMode_NODE, runtimeapi.NamespaceMode_NODE
		})}},
		"user namespace": {pod: []testbed.PodOption{containerdUserNamespace}, userNamespace: true},
		"terminal":       config(func(c *runtimeapi.ContainerConfig) { c.Tty, c.Stdin = true, true }),
		"image settings": config(testbed.Image(withVolume.Ref)),
		"mounts": config(func(c *runtimeapi.ContainerConfig) {
			c.Mounts = []*runtimeapi.Mount{
				{HostPath: dir, ContainerPath: "/a/b", Readonly: true},
				{HostPath: dir, ContainerPath: "/a"},
				{HostPath: dir, ContainerPath: "/dev/shm"},
				{HostPath: "/run", ContainerPath: "/host-run", Propagation: runtimeapi.MountPropagation_PROPAGATION_HOST_TO_CONTAINER},
			}
		}),
		"device": config(func(c *runtimeapi.ContainerConfig) {
			c.Devices = []*runtimeapi.Device{{HostPath: "/dev/null", ContainerPath: "/dev/nothing", Permissions: "r"}}
		}),
		"limits": config(func(c *runtimeapi.ContainerConfig) {
			limits := c.GetLinux().GetResources()
			limits.CpuQuota, limits.CpuShares, limits.CpusetCpus, limits.MemoryLimitInBytes, limits.OomScoreAdj = 50000, 512, "0", 64<<20, 900
		}),
		"annotations that a runtime would act on": config(func(c *runtimeapi.ContainerConfig) {
			c.Annotations["org.systemd.property.TasksMax"] = "uint64 1"
			c.Annotations["run.oci.keep_original_groups"] = "1"
		}),
	}
}

// Each difference that is taken out before the comparison is listed in docs/containerd.md.
func TestContainerdSpecIsThePluginsApartFromDeliberateDifferences(t *testing.T) {
	testbed.OnlyOn(t, testbed.Containerd, "Docker writes the OCI spec itself")
	n := testbed.Use(t)
	containerdWithPlugin(n)
	for name, request := range containerdSpecCases(t, n) {
		t.Run(name, func(t *testing.T) {
			if request.userNamespace && !testbed.IsLatest() {
				t.Skip("user namespaces need containerd 2.0; TestContainerdUserNamespaces asserts the refusal")
			}
			n := testbed.Use(t)
			ourPod, pluginPod := n.RunPod(request.pod...), n.Connect(testbed.ContainerdSocket).RunPod(request.pod...)
			ours := containerdComparableSpec(t, n, ourPod, ourPod.Create(request.container...).ID)
			plugins := containerdComparableSpec(t, n, pluginPod, pluginPod.Create(request.container...).ID)
			containerdCompareSpecs(t, plugins, ours)
		})
	}
	t.Run("pause", func(t *testing.T) {
		n := testbed.Use(t)
		shared := testbed.PodPID(runtimeapi.NamespaceMode_POD)
		ourPod, pluginPod := n.RunPod(shared), n.Connect(testbed.ContainerdSocket).RunPod(shared)
		ourPod.Start()
		ours, plugins := containerdComparableSpec(t, n, ourPod, ourPod.ID), containerdComparableSpec(t, n, pluginPod, pluginPod.ID)

		assert.Subset(t, plugins.Process.Capabilities.Bounding, ours.Process.Capabilities.Bounding)
		assert.Subset(t, ours.Linux.MaskedPaths, plugins.Linux.MaskedPaths)
		assert.Subset(t, ours.Linux.ReadonlyPaths, plugins.Linux.ReadonlyPaths)
		assert.Equal(t, plugins.Linux.Namespaces, ours.Linux.Namespaces)
		assert.Equal(t, plugins.Linux.Resources.Devices, ours.Linux.Resources.Devices)
		assert.Equal(t, plugins.Process.User.UID, ours.Process.User.UID)
		assert.Subset(t, slices.Collect(maps.Keys(ours.Annotations)), slices.Collect(maps.Keys(plugins.Annotations)))
		assert.NotNil(t, ours.Linux.Seccomp)
		assert.True(t, ours.Root.Readonly)
		assert.True(t, ours.Process.NoNewPrivileges)
	})
}

// containerdComparableSpec reads a spec without what names one pod or one server, and without an order that means nothing.
func containerdComparableSpec(t *testing.T, n *testbed.Node, pod *testbed.Pod, id string) *specs.Spec {
	t.Helper()
	encoded, err := json.Marshal(containerdRecordOf(t, n, id).Spec)
	require.NoError(t, err)
	metadata := pod.Config.GetMetadata()
	anonymous := strings.NewReplacer(pod.ID, "POD", id, "ID", metadata.GetUid(), "UID").Replace(string(encoded))
	spec := &specs.Spec{}
	require.NoError(t, json.Unmarshal([]byte(strings.ReplaceAll(anonymous, metadata.GetName(), "NAME")), spec))

	spec.Version = ""
	process := spec.Process
	for _, list := range [][]string{process.Env, process.Capabilities.Bounding, process.Capabilities.Effective, process.Capabilities.Permitted} {
		slices.Sort(list)
	}
	slices.Sort(process.User.AdditionalGids)
	for i, mount := range spec.Mounts {
		slices.Sort(mount.Options)
		if mount.Type == "bind" && (strings.Contains(mount.Source, "POD") || strings.Contains(mount.Source, "ID")) {
			spec.Mounts[i].Source = "the server's own"
		}
	}
	slices.SortStableFunc(spec.Mounts, func(a, b specs.Mount) int { return strings.Compare(a.Destination, b.Destination) })
	// The plugin joins even the node's namespaces through its pause container.
	hostOptions := pod.Config.GetLinux().GetSecurityContext().GetNamespaceOptions()
	onHost := map[specs.LinuxNamespaceType]bool{
		specs.NetworkNamespace: hostOptions.GetNetwork() == runtimeapi.NamespaceMode_NODE,
		specs.UTSNamespace:     hostOptions.GetNetwork() == runtimeapi.NamespaceMode_NODE,
		specs.IPCNamespace:     hostOptions.GetIpc() == runtimeapi.NamespaceMode_NODE,
		specs.PIDNamespace:     hostOptions.GetPid() == runtimeapi.NamespaceMode_NODE,
	}
	spec.Linux.Namespaces = slices.DeleteFunc(spec.Linux.Namespaces, func(namespace specs.LinuxNamespace) bool { return onHost[namespace.Type] })
	for i, namespace := range spec.Linux.Namespaces {
		if namespace.Path != "" || id == pod.ID {
			spec.Linux.Namespaces[i].Path = "the pod's"
		}
	}
	slices.SortFunc(spec.Linux.Namespaces, func(a, b specs.LinuxNamespace) int { return strings.Compare(string(a.Type), string(b.Type)) })
	return spec
}

func containerdCompareSpecs(t *testing.T, plugins, ours *specs.Spec) {
	t.Helper()
	// The plugin drops hugepage limits unless it is configured otherwise.
	plugins.Linux.Resources.HugepageLimits, ours.Linux.Resources.HugepageLimits = nil, nil

	// Our default profiles are those of containerd 2.4, whichever version runs.
	if plugins.Process.ApparmorProfile == "cri-containerd.apparmor.d" {
		plugins.Process.ApparmorProfile = "criserver-default"
	}
	if !testbed.IsLatest() {
		if theirs := plugins.Linux.Seccomp; theirs != nil && theirs.DefaultAction == specs.ActErrno {
			require.NotNil(t, ours.Linux.Seccomp)
			assert.Equal(t, specs.ActErrno, ours.Linux.Seccomp.DefaultAction)
			plugins.Linux.Seccomp = ours.Linux.Seccomp
		}
		// Older plugins give root's groups to the user that an image names.
		assert.Subset(t, plugins.Process.User.AdditionalGids, ours.Process.User.AdditionalGids)
		plugins.Process.User.AdditionalGids = ours.Process.User.AdditionalGids
		assert.Subset(t, ours.Annotations, plugins.Annotations)
		plugins.Annotations = ours.Annotations
	}

	// A mount may have further restrictions.
	require.Len(t, ours.Mounts, len(plugins.Mounts), "ours: %v\nthe plugin's: %v", ours.Mounts, plugins.Mounts)
	for i, theirs := range plugins.Mounts {
		ours.Mounts[i].Options = slices.DeleteFunc(ours.Mounts[i].Options, func(option string) bool {
			return slices.Contains([]string{"nosuid", "nodev", "noexec"}, option) && !slices.Contains(theirs.Options, option)
		})
		if strings.HasPrefix(theirs.Destination, "/etc/") {
			// The pod's own files belong to its root, and need no mapping.
			plugins.Mounts[i].UIDMappings, plugins.Mounts[i].GIDMappings = nil, nil
		}
		// These describe the node's cgroup mount, and runc does not apply them.
		plugins.Mounts[i].Options = slices.DeleteFunc(theirs.Options, func(option string) bool {
			return option == "nsdelegate" || option == "memory_recursiveprot"
		})
	}

	want, err := json.MarshalIndent(plugins, "", " ")
	require.NoError(t, err)
	got, err := json.MarshalIndent(ours, "", " ")
	require.NoError(t, err)
	assert.Equal(t, string(want), string(got))
}
