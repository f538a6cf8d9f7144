package kubelet

import (
	"maps"
	"strings"
	"testing"
	"unicode/utf16"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/criserver/criserver/cmd/criserver/internal/migrate/node"
	"github.com/criserver/criserver/cmd/criserver/internal/migrate/node/nodetest"
)

const (
	oldEndpoint = "unix:///var/run/cri-dockerd.sock"
	newEndpoint = "unix:///run/criserver/criserver.sock"

	packagedUnit = "/usr/lib/systemd/system/kubelet.service"
	packagedDrop = "/usr/lib/systemd/system/kubelet.service.d/10-kubeadm.conf"
	ownDrop      = "/etc/systemd/system/kubelet.service.d/20-own.conf"
	kubeadmFlags = "/var/lib/kubelet/kubeadm-flags.env"
	defaults     = "/etc/default/kubelet"
	mainFile     = "/var/lib/kubelet/config.yaml"
	instanceFile = "/var/lib/kubelet/instance-config.yaml"

	withFlag = "--container-runtime-endpoint=OLD"
	withFile = "--config " + mainFile
)

type texts = map[string]string

// redirect returns the edited files. In the texts, OLD and NEW stand for the endpoints.
func redirect(args string, given texts) (*Kubelet, texts, error) {
	spell := strings.NewReplacer("OLD", oldEndpoint)
	files := nodetest.Files{}
	unit := node.Unit{Name: "kubelet.service", EnvironmentFiles: []string{kubeadmFlags, "/etc/default/kube*"}}
	for path, text := range given {
		files.Set(path, spell.Replace(text))
	}
	for _, path := range []string{packagedUnit, packagedDrop, ownDrop} {
		if given[path] != "" {
			unit.Files = append(unit.Files, path)
		}
	}
	k, err := Read(files, node.Process{Args: strings.Fields("kubelet " + spell.Replace(args)), Directory: "/"})
	if err != nil {
		return nil, nil, err
	}
	redirection, err := k.Redirect(files, unit, newEndpoint)
	if err != nil {
		return nil, nil, err
	}
	edited := texts{}
	for path, content := range redirection.Edits {
		edited[path] = strings.NewReplacer(oldEndpoint, "OLD", newEndpoint, "NEW").Replace(string(content.Data))
	}
	return k, edited, nil
}

// savings are ways in which editors save one text.
var savings = map[string]func(string) string{
	"plain":            func(text string) string { return text },
	"CRLF":             func(text string) string { return strings.ReplaceAll(text, "\n", "\r\n") },
	"byte-order mark":  func(text string) string { return "\ufeff" + text },
	"blank lines":      func(text string) string { return "\n\n" + text + "\n\n" },
	"no final newline": func(text string) string { return strings.TrimSuffix(text, "\n") },
}

func TestRedirect(t *testing.T) {
	for name, c := range map[string]struct {
		args, origin string
		given, want  texts
	}{
		"kubeadm's flags": {
			withFlag, "--container-runtime-endpoint",
			texts{kubeadmFlags: "# was " + withFlag + "\nKUBELET_KUBEADM_ARGS=\"" + withFlag + " --image-service-endpoint=OLD --v=2\"\n"},
			texts{kubeadmFlags: "# was " + withFlag + "\nKUBELET_KUBEADM_ARGS=\"--container-runtime-endpoint=NEW --image-service-endpoint=NEW --v=2\"\n"},
		},
		"a separate word, in quotes": {
			"--container_runtime_endpoint OLD", "--container-runtime-endpoint",
			texts{defaults: "KUBELET_EXTRA_ARGS=--container_runtime_endpoint 'OLD'\n"},
			texts{defaults: "KUBELET_EXTRA_ARGS=--container_runtime_endpoint 'NEW'\n"},
		},
		"a bare path, beside cadvisor's flag": {
			"--container-runtime-endpoint=/run/containerd/containerd.sock", "--container-runtime-endpoint",
			texts{defaults: "A=--containerd=/run/containerd/containerd.sock --container-runtime-endpoint=/run/containerd/containerd.sock\n"},
			texts{defaults: "A=--containerd=/run/containerd/containerd.sock --container-runtime-endpoint=NEW\n"},
		},
		"a variable": {
			withFlag, "--container-runtime-endpoint",
			texts{
				packagedUnit: "ExecStart=kubelet --container-runtime-endpoint $CRI --image-service-endpoint=${SOCKET}\n",
				ownDrop:      "[Service]\nEnvironment=\"CRI=OLD\"\n", defaults: "SOCKET=OLD\n",
			},
			texts{ownDrop: "[Service]\nEnvironment=\"CRI=NEW\"\n", defaults: "SOCKET=NEW\n"},
		},
		"a bare path in a variable of both flags, beside another program's": {
			withFlag + " --image-service-endpoint=OLD", "--container-runtime-endpoint",
			texts{
				packagedUnit: "# --image-service-endpoint=$ADDRESS\nExecStart=kubelet --container-runtime-endpoint=unix://${S} --image-service-endpoint=unix://${S}\n",
				defaults:     "S=/run/cri-dockerd.sock\nADDRESS=/run/cri-dockerd.sock\n",
			},
			texts{defaults: "S=/run/criserver/criserver.sock\nADDRESS=/run/cri-dockerd.sock\n"},
		},
		"an image service on the default socket": {
			withFile, "kubelet's default",
			texts{mainFile: "imageServiceEndpoint: " + DefaultEndpoint + "\n"},
			texts{mainFile: "containerRuntimeEndpoint: NEW\nimageServiceEndpoint: NEW\n"},
		},
		"comments within the command": {
			"--v=2", "kubelet's default",
			texts{ownDrop: "[Service]\nExecStart=kubelet \\\n # one\n; two \\\n --v=2\n# three\n"},
			texts{ownDrop: "[Service]\nExecStart=kubelet \\\n # one\n; two \\\n --v=2 --container-runtime-endpoint=NEW\n# three\n"},
		},
		"a package's unit is copied": {
			withFlag, "--container-runtime-endpoint",
			texts{packagedUnit: "ExecStart=kubelet --container-runtime-endpoint \\\n  OLD\n"},
			texts{"/etc/systemd/system/kubelet.service": "ExecStart=kubelet --container-runtime-endpoint \\\n  NEW\n"},
		},
		"a flag beats a file, and both change": {
			withFile + " " + withFlag, "--container-runtime-endpoint",
			texts{defaults: "A=" + withFlag + "\n", mainFile: "containerRuntimeEndpoint: unix:///run/cri-dockerd.sock\n"},
			texts{defaults: "A=--container-runtime-endpoint=NEW\n", mainFile: "containerRuntimeEndpoint: NEW\n"},
		},
		"the main file, kubeadm's copy and crictl": {
			withFile, mainFile,
			texts{mainFile: "containerRuntimeEndpoint: 'OLD' # ours\n", instanceFile: "containerRuntimeEndpoint: \"OLD\"\n", CrictlFile: "runtime-endpoint: OLD\nimage-endpoint: OLD\n"},
			texts{mainFile: "containerRuntimeEndpoint: 'NEW' # ours\n", instanceFile: "containerRuntimeEndpoint: \"NEW\"\n", CrictlFile: "runtime-endpoint: NEW\nimage-endpoint: NEW\n"},
		},
		"the last drop-in wins": {
			withFile + " --config-dir=etc/k.d", "/etc/k.d/b/2.conf",
			texts{
				mainFile: "containerRuntimeEndpoint: unix:///a\n", "/etc/k.d/a.conf": "containerRuntimeEndpoint: unix:///b\n",
				"/etc/k.d/b/2.conf": "{\"containerRuntimeEndpoint\":\"OLD\"}\n", "/etc/k.d/c.conf": "maxPods: 7\n", "/etc/k.d/d.bak": "containerRuntimeEndpoint: unix:///c\n",
			},
			texts{"/etc/k.d/b/2.conf": "{\"containerRuntimeEndpoint\":\"NEW\"}\n"},
		},
		"the default, with YAML": {
			withFile, "kubelet's default",
			texts{mainFile: "# ours\n---\nkind: KubeletConfiguration\n"},
			texts{mainFile: "# ours\n---\ncontainerRuntimeEndpoint: NEW\nkind: KubeletConfiguration\n"},
		},
		"the default, with kubeadm's empty value": {
			withFile, "kubelet's default",
			texts{mainFile: "a: 1\ncontainerRuntimeEndpoint: \"\"\nb: 2\n"},
			texts{mainFile: "a: 1\ncontainerRuntimeEndpoint: \"NEW\"\nb: 2\n"},
		},
		"the default, with JSON": {
			withFile, "kubelet's default",
			texts{mainFile: "{\n\t\"kind\": \"KubeletConfiguration\"\n}\n"},
			texts{mainFile: "{\n\t\"containerRuntimeEndpoint\": \"NEW\",\n\t\"kind\": \"KubeletConfiguration\"\n}\n"},
		},
		"the default, with JSON on one line": {
			withFile, "kubelet's default",
			texts{mainFile: "{\"a\":1}\n"},
			texts{mainFile: "{\"containerRuntimeEndpoint\": \"NEW\", \"a\":1}\n"},
		},
		"the default, with no file": {
			"--v=2", "kubelet's default",
			texts{packagedUnit: "[Service]\nExecStart=kubelet\n", packagedDrop: "[Service]\nExecStart=\nExecStart=kubelet \\\n --v=2\nNice=1\n", ownDrop: "[Unit]\n"},
			texts{"/etc/systemd/system/kubelet.service.d/10-kubeadm.conf": "[Service]\nExecStart=\nExecStart=kubelet \\\n --v=2 --container-runtime-endpoint=NEW\nNice=1\n"},
		},
	} {
		for saving, save := range savings {
			t.Run(name+"/"+saving, func(t *testing.T) {
				given, want := maps.Clone(c.given), maps.Clone(c.want)
				for _, files := range []texts{given, want} {
					for path, text := range files {
						files[path] = save(text)
					}
				}
				k, edited, err := redirect(c.args, given)
				require.NoError(t, err)
				assert.Equal(t, c.origin, k.Origin)
				assert.Equal(t, want, edited)
			})
		}
	}
}

func TestWhatCannotBeRedirected(t *testing.T) {
	wide := []byte{0xff, 0xfe}
	for _, unit := range utf16.Encode([]rune("kind: KubeletConfiguration\n")) {
		wide = append(wide, byte(unit), byte(unit>>8))
	}
	for want, c := range map[string]struct {
		args  string
		given texts
	}{
		"if a script adds the flag":         {withFlag, texts{packagedUnit: "ExecStart=/opt/start-kubelet\n", defaults: "#A=" + withFlag}},
		"does not exist":                    {withFile, nil},
		mainFile + ": yaml: line 2":         {withFile, texts{mainFile: "a: 1\n\tb: 2\n"}},
		"write it on one line":              {withFile, texts{mainFile: "containerRuntimeEndpoint: >-\n  OLD\n"}},
		"has --container-runtime-":          {withFlag, texts{packagedUnit: "ExecStart=/opt/start-kubelet --image-service-endpoint=OLD\n", defaults: "ADDRESS=OLD"}},
		"has --image-service-":              {withFlag + " --image-service-endpoint=OLD", texts{defaults: "A=" + withFlag}},
		endpointKey + " cannot be":          {withFile, texts{mainFile: "containerRuntimeEndpoint: >-\n  OLD\nimageServiceEndpoint: OLD\n"}},
		imageKey + " cannot be":             {withFile, texts{mainFile: "containerRuntimeEndpoint: OLD\nimageServiceEndpoint: >-\n  OLD\n"}},
		"must have the line " + endpointKey: {withFile, texts{mainFile: ""}},
		"with LF or CRLF line ends":         {withFile, texts{mainFile: "# ours\rkind: KubeletConfiguration\r"}},
		"be UTF-8 text":                     {withFile, texts{mainFile: string(wide)}},
		"to which a flag can be add":        {"", texts{packagedUnit: "ExecStart=/bin/sh -c 'exec kubelet'\n"}},
	} {
		_, _, err := redirect(c.args, c.given)
		assert.ErrorContains(t, err, want)
	}
}

func TestAFlagIsNotAddedToTheCommentThatEndsAFile(t *testing.T) {
	const command = "ExecStart=kubelet \\\n# --v=2"
	_, edited, err := redirect("", texts{ownDrop: command})
	require.NoError(t, err)
	assert.Equal(t, texts{ownDrop: command + "\n --container-runtime-endpoint=NEW"}, edited)
}

func TestRestoreKeepsTheFormOfEachValue(t *testing.T) {
	restored := Restore([]byte("A="+newEndpoint+"\nB=/run/criserver/criserver.sock\nC='/var/run/criserver/criserver.sock'\n"), newEndpoint, oldEndpoint)
	assert.Equal(t, "A="+oldEndpoint+"\nB=/var/run/cri-dockerd.sock\nC='/var/run/cri-dockerd.sock'\n", string(restored))
}

func TestASeparateImageServiceIsRefused(t *testing.T) {
	const soci = "unix:///run/soci.sock"
	for _, c := range []struct{ args, file, want string }{
		{"", "imageServiceEndpoint: " + soci, soci + ", from " + mainFile},
		{"--image-service-endpoint " + soci, "a: 1", soci + ", from --image-service-endpoint"},
		{"--image-service-endpoint=", "imageServiceEndpoint: " + soci, ""},
		{"", "imageServiceEndpoint: /var/run/containerd/containerd.sock", ""},
		{"", `imageServiceEndpoint: ""`, ""},
	} {
		k, _, err := redirect(withFile+" "+c.args, texts{mainFile: c.file})
		require.NoError(t, err)
		if c.want == "" {
			assert.NoError(t, k.CheckImageService(), c)
		} else {
			assert.ErrorContains(t, k.CheckImageService(), c.want)
		}
	}
}

func TestKubeadmIsKnownByItsFile(t *testing.T) {
	for file, want := range map[string]bool{"/data/kubeadm-flags.env": true, kubeadmFlags: true, "/data/other.env": false} {
		k, err := Read(nodetest.Files{file: {}}, node.Process{Args: []string{"kubelet", "--root-dir=/data"}})
		require.NoError(t, err)
		assert.Equal(t, want, k.Kubeadm, file)
	}
}

func TestHealthAddress(t *testing.T) {
	for want, c := range map[string]struct{ args, file string }{
		"127.0.0.1:10248": {"", "a: 1"},
		"":                {"", "healthzPort: 0"},
		"[::1]:7":         {"--healthz-port=7", "healthzPort: 0\nhealthzBindAddress: '::1'"},
	} {
		k, _, err := redirect(withFile+" "+c.args, texts{mainFile: c.file})
		require.NoError(t, err)
		assert.Equal(t, want, k.HealthAddress)
	}
}

func TestPodPaths(t *testing.T) {
	for _, want := range []string{
		"/sys/fs/cgroup/kubepods.slice/kubepods-poda_b.slice",
		"/sys/fs/cgroup/kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-burstable.slice/kubelet-kubepods-burstable-poda_b.slice",
		"/sys/fs/cgroup/memory/kubepods/besteffort/poda-b",
	} {
		files := nodetest.Files{want + "/cgroup.procs": {}, "/k/pods/a-b/etc-hosts": {}}
		directory, cgroup := PodPaths(files, "/k", "a-b")
		assert.Equal(t, "/k/pods/a-b", directory)
		assert.Contains(t, cgroup, want)
		directory, cgroup = PodPaths(files, "/k", "c-d")
		assert.Empty(t, directory+cgroup)
	}
}
