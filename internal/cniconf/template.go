package cniconf

import (
	"bytes"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"text/template"
	"unicode/utf8"

	"github.com/containernetworking/cni/libcni"
	"github.com/moby/sys/atomicwriter"
)

// RenderedFile is the name of the configuration that a Template writes.
const RenderedFile = "10-criserver-net.conflist"

// The ranges are those reserved for documentation.
var sampleCIDRs = [][]string{{"192.0.2.0/24"}, {"192.0.2.0/24", "2001:db8::/64"}, {"2001:db8::/64", "192.0.2.0/24"}, {"2001:db8::/64"}}

// Template is the path of a Go template for a CNI configuration. The file is read at each use.
type Template string

// templateValues has the names that containerd's CRI plugin gives its conf_template.
type templateValues struct {
	PodCIDR       string
	PodCIDRRanges []string
	// Routes holds the default route of each address family that the node has.
	Routes []string
}

// Sample renders the template before the node's CIDRs are known. One that suits any kind of node passes,
// since it may be written for one address family, or for both.
func (t Template) Sample() (*libcni.NetworkConfigList, error) {
	var first error
	for _, cidrs := range sampleCIDRs {
		_, list, err := t.render(cidrs)
		if err == nil {
			return list, nil
		}
		if first == nil {
			first = err
		}
	}
	return nil, first
}

// Write renders the template into dir, unless that holds a configuration. With replace set, one that is
// only the template's own earlier result does not count. It reports whether it wrote.
func (t Template) Write(dir string, cidrs []string, replace bool) (bool, error) {
	target := filepath.Join(dir, RenderedFile)
	files, err := configFiles(dir)
	if err != nil || len(files) > 0 && (!replace || !slices.Equal(files, []string{target})) {
		return false, err
	}
	text, _, err := t.render(cidrs)
	if err != nil {
		return false, err
	}
	if err = os.MkdirAll(dir, 0o755); err == nil {
		err = atomicwriter.WriteFile(target, text, 0o644)
	}
	return err == nil, err
}

func (t Template) render(cidrs []string) ([]byte, *libcni.NetworkConfigList, error) {
	source, err := readText(string(t))
	if err == nil && !utf8.Valid(source) {
		err = errors.New("it is not UTF-8 text")
	}
	if err != nil {
		return nil, nil, fmt.Errorf("read the CNI template %s: %w", t, err)
	}
	var text bytes.Buffer
	parsed, err := template.New(string(t)).Parse(string(source))
	if err == nil {
		err = parsed.Execute(&text, valuesFor(cidrs))
	}
	if err != nil {
		return nil, nil, fmt.Errorf("%w (a CNI template may use .PodCIDR, .PodCIDRRanges and .Routes)", err)
	}
	list, err := parseList(text.Bytes(), "")
	if err != nil {
		return nil, nil, fmt.Errorf("what the CNI template %s renders for %v is not a valid configuration: %w", t, cidrs, err)
	}
	return text.Bytes(), list, nil
}

func valuesFor(cidrs []string) templateValues {
	values := templateValues{PodCIDR: cidrs[0], PodCIDRRanges: cidrs}
	for _, route := range []string{"0.0.0.0/0", "::/0"} {
		if slices.ContainsFunc(cidrs, func(cidr string) bool {
			prefix, _ := netip.ParsePrefix(cidr)
			return netip.MustParsePrefix(route).Overlaps(prefix)
		}) {
			values.Routes = append(values.Routes, route)
		}
	}
	return values
}
