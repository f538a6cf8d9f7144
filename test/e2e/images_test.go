package e2e

import (
	"maps"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"k8s.io/client-go/util/cert"

	"github.com/criserver/criserver/test/testbed"
)

// The users and groups of agnhost's image.
const (
	agnhostPasswd = "root:x:0:0:root:/root:/bin/sh\nuser-defined-in-image:x:1000:1000::/:/bin/sh\n"
	agnhostGroup  = "root:x:0:\nuser-defined-in-image:x:1000:\ngroup-defined-in-image:x:50000:user-defined-in-image\n"
)

// pushImages adds stand-ins for the images that the specs pull, under the names in Kubernetes'
// test/utils/image/manifest.go. The testbed already has pause and nonewprivs.
func pushImages(t *testing.T, registry *testbed.Registry) {
	const repository = "e2e-test-images/"

	// Two specs need "sh" to pass on a variable named data-1, as the real image's does and Debian's busybox does not,
	// so bash comes first on PATH. /bin/sh stays busybox, because another spec expects its wording of an error.
	registry.Push(repository+"busybox:1.37.0-1", testbed.ImageSpec{Files: programs(t, map[string]string{"/usr/bin/sh": "bash"})})
	registry.Push(repository+"nonroot:1.4", testbed.ImageSpec{Config: testbed.ImageConfig{User: "1234"}})

	// Debian's busybox has an nc without UDP. The real image has OpenBSD's too.
	agnhost := programs(t, map[string]string{"/agnhost": "agnhost", "/bin/bash": "bash", "/bin/curl": "curl", "/bin/nc": "nc.openbsd"})
	certificate, key, err := cert.GenerateSelfSignedCertKey("localhost", nil, nil)
	require.NoError(t, err)
	maps.Copy(agnhost, map[string]testbed.File{
		"/agnhost-2":     {Symlink: "agnhost"},
		"/localhost.crt": {Content: string(certificate), Mode: 0o644},
		"/localhost.key": {Content: string(key), Mode: 0o644},
		"/etc/passwd":    {Content: agnhostPasswd, Mode: 0o644},
		"/etc/group":     {Content: agnhostGroup, Mode: 0o644},
	})
	registry.Push(repository+"agnhost:2.56", testbed.ImageSpec{
		Files:  agnhost,
		Config: testbed.ImageConfig{Entrypoint: []string{"/agnhost"}, Cmd: []string{"pause"}},
	})

	// One spec expects a pull without a secret to fail. The missing login must be why, and not a missing image.
	registry.Push("private/alpine:3.7", testbed.ImageSpec{})
	registries := filepath.Join(t.TempDir(), "registries.yaml")
	require.NoError(t, os.WriteFile(registries, []byte("gcAuthenticatedRegistry: "+testbed.BasicAuthHost+"/private\n"), 0o600))
	t.Setenv("KUBE_TEST_REPO_LIST", registries)
}

// programs returns the node's programs and their libraries. The keys are the paths in the image.
func programs(t *testing.T, byPath map[string]string) map[string]testbed.File {
	all := map[string]testbed.File{}
	for path, program := range byPath {
		files, err := testbed.ProgramFiles(program, path)
		require.NoError(t, err)
		maps.Copy(all, files)
	}
	return all
}
