package testbed

import (
	"fmt"
	"maps"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"sync"

	v1 "github.com/google/go-containerregistry/pkg/v1"
)

// Stand-ins for well-known images, made from this machine's programs.
const (
	// BusyboxImage also has ipcs and pgrep, and the users root, www-data (33) and nobody.
	BusyboxImage = RegistryHost + "/busybox:latest"
	// NginxImage answers "hello\n" on port 80.
	NginxImage = RegistryHost + "/nginx:latest"
	// PauseImage runs a process named pause. It has the name of the server's default.
	PauseImage = "registry.k8s.io/pause:3.10.2"
)

const (
	basePasswd = `root:x:0:0:root:/root:/bin/sh
www-data:x:33:33:www-data:/var/www:/bin/false
nobody:x:65534:65534:nobody:/:/bin/false
`
	baseGroup = `root:x:0:
wheel:x:10:root
www-data:x:33:
nogroup:x:65534:
`
	nginxConfig = `user www-data;
pid /var/run/nginx.pid;
events {}
http {
  access_log off;
  server {
    listen %d;
    return 200 "hello\n";
  }
}
`
)

// ProgramFiles returns a program of this machine as the file at imagePath, and the libraries that it loads.
func ProgramFiles(program, imagePath string) (map[string]File, error) {
	source, err := exec.LookPath(program)
	if err != nil {
		return nil, err
	}
	sources := map[string]string{imagePath: source}
	libraries, _ := exec.Command("ldd", source).Output() // it fails for a static program, which needs none
	for word := range strings.FieldsSeq(string(libraries)) {
		if strings.HasPrefix(word, "/") {
			sources[word] = word
		}
	}
	files := map[string]File{}
	for target, source := range sources {
		content, err := os.ReadFile(source)
		if err != nil {
			return nil, err
		}
		files[target] = File{Content: string(content)}
	}
	return files, nil
}

var busyboxLayer = sync.OnceValues(func() (v1.Layer, error) {
	files := map[string]File{
		"/etc/passwd": {Content: basePasswd, Mode: 0o644},
		"/etc/group":  {Content: baseGroup, Mode: 0o644},
		"/root":       {Dir: true, Mode: 0o700},
		"/tmp":        {Dir: true, Mode: 0o1777},
		"/var/run":    {Dir: true},
	}
	applets, err := output(exec.Command("busybox", "--list"))
	if err != nil {
		return nil, err
	}
	// Hard links, as in the real image: critest masks /bin/ls, and a symlink would mask every applet.
	for applet := range strings.FieldsSeq(applets) {
		files["/bin/"+applet] = File{HardLink: "/bin/busybox"}
	}
	for _, program := range []string{"busybox", "ipcs", "pgrep"} {
		more, err := ProgramFiles(program, "/bin/"+program)
		if err != nil {
			return nil, err
		}
		maps.Copy(files, more)
	}
	return buildLayer(files)
})

// standardImages collects images and keeps the first error, so that their list reads as a table.
type standardImages struct {
	registry *registryServer
	err      error
}

func (s *standardImages) program(program, imagePath string) map[string]File {
	files, err := ProgramFiles(program, imagePath)
	if err != nil {
		s.err = err
		return map[string]File{}
	}
	return files
}

func (s *standardImages) layer(files map[string]File) v1.Layer {
	var layer v1.Layer
	if s.err == nil {
		layer, s.err = buildLayer(files)
	}
	return layer
}

func (s *standardImages) push(names []string, config ImageConfig, layers ...v1.Layer) {
	var image v1.Image
	if s.err == nil {
		image, s.err = buildImage(config, layers...)
	}
	for _, name := range names {
		if s.err == nil {
			s.err = s.registry.push(image, name)
		}
	}
}

// pushStandardImages pushes the testbed's own images, and those that critest pulls.
func (r *registryServer) pushStandardImages() error {
	const e2e, tools = "e2e-test-images/", "k8s-staging-cri-tools/"
	base, err := busyboxLayer()
	if err != nil {
		return err
	}
	s := standardImages{registry: r}
	file := func(path, content string) v1.Layer { return s.layer(map[string]File{path: {Content: content}}) }
	// A label keeps apart images that must not share an ID, since removing one removes all its names.
	label := func(name string) map[string]string { return map[string]string{"testbed.image": name} }

	pause := s.layer(s.program("catatonit", "/pause"))
	for _, tag := range []string{"3.9", "3.10", "3.10.1", "3.10.2"} {
		s.push([]string{"pause:" + tag}, ImageConfig{Entrypoint: []string{"/pause", "-P"}, User: "65535:65535", Labels: label(tag)}, pause)
	}
	for _, name := range []string{"busybox:latest", "library/busybox:latest", e2e + "busybox:1.29-2"} {
		s.push([]string{name}, ImageConfig{Labels: label(name)}, base)
	}

	nginxFiles := s.program("nginx", "/usr/sbin/nginx")
	nginxFiles["/var/lib/nginx"] = File{Dir: true}
	nginx := s.layer(nginxFiles)
	for name, port := range map[string]int{"nginx:latest": 80, e2e + "nginx:1.14-2": 80, tools + "hostnet-nginx-" + runtime.GOARCH: 12003} {
		config := ImageConfig{Cmd: []string{"nginx", "-e", "stderr", "-g", "daemon off;"}, Labels: label(name)}
		s.push([]string{name}, config, base, nginx, file("/etc/nginx/nginx.conf", fmt.Sprintf(nginxConfig, port)))
	}
	s.push([]string{e2e + "httpd:2.4.39-4"}, ImageConfig{Cmd: []string{"sh", "-c", "echo httpd is starting; exec httpd -f -h /srv"}},
		base, file("/srv/index.html", "hello\n"))

	setuid := s.program("id", "/setuid/id")
	setuid["/setuid/id"] = File{Content: setuid["/setuid/id"].Content, Mode: 0o4755}
	s.push([]string{e2e + "nonewprivs:1.3"}, ImageConfig{Cmd: []string{"sh", "-c", `echo "Effective uid: $(/setuid/id -u)"`}}, base, s.layer(setuid))

	for name, user := range map[string]string{"uid": "1002", "username": "www-data", "uid-group": "1003:1003", "username-group": "www-data:www-data"} {
		s.push([]string{tools + "test-image-user-" + name}, ImageConfig{User: user}, base)
	}
	s.push([]string{tools + "test-image-predefined-group"}, ImageConfig{User: "1000"}, base, s.layer(map[string]File{
		"/etc/passwd": {Content: basePasswd + "default-user:x:1000:1000::/:/bin/sh\n", Mode: 0o644},
		"/etc/group":  {Content: baseGroup + "default-user:x:1000:\ngroup-defined-in-image:x:50000:default-user\n", Mode: 0o644},
	}))
	for _, name := range []string{"1", "2", "3", "latest", "tag:test", "tag:all"} {
		s.push([]string{tools + "test-image-" + name}, ImageConfig{}, base, file("/name", name))
	}
	const tagged = tools + "test-image-tags"
	s.push([]string{tagged + ":1", tagged + ":2", tagged + ":3"}, ImageConfig{}, base, file("/name", tagged))
	return s.err
}
