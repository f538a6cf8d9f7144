package testbed

import (
	"crypto/rand"
	"slices"
	"strings"
)

// Collect runs containerd's garbage collector, and waits until it has finished.
func (n *Node) Collect() {
	n.t.Helper()
	// The collector serves every namespace. In one of its own, this lease cannot be taken for a leak.
	lease := rand.Text()
	n.MustRun("ctr", "--namespace", "collect", "leases", "create", "--id", lease)
	n.MustRun("ctr", "--namespace", "collect", "leases", "delete", "--sync", lease)
}

// ImageObjects names all that a pull can make in a containerd namespace, each after its kind: images,
// leases, snapshots, content and ingests.
func (n *Node) ImageObjects(namespace string) []string {
	n.t.Helper()
	var objects []string
	for kind, list := range map[string][]string{
		"image": {"images", "list"}, "lease": {"leases", "list"}, "snapshot": {"snapshots", "list"},
		"content": {"content", "list"}, "ingest": {"content", "active"},
	} {
		_, rows, _ := strings.Cut(n.MustRun("ctr", append([]string{"--namespace", namespace}, list...)...), "\n")
		for row := range strings.Lines(rows) {
			objects = append(objects, kind+" "+strings.Fields(row)[0])
		}
	}
	slices.Sort(objects)
	return objects
}
