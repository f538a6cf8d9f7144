package network

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"strings"
	"unicode"

	"github.com/sirupsen/logrus"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/errclass"
)

const localHosts = `127.0.0.1	localhost
::1	localhost ip6-localhost ip6-loopback
fe00::0	ip6-localnet
ff00::0	ip6-mcastprefix
ff02::1	ip6-allnodes
ff02::2	ip6-allrouters
`

// lineBreaks would let a value add a line of its own. Some parsers end a line at a carriage return.
const lineBreaks = "\r\n"

// HostsFile returns a pod's /etc/hosts. On the host network that is the node's, under our header.
func HostsFile(hostname string, ips []string, hostNetwork bool) ([]byte, error) {
	if hostNetwork {
		node, err := readNodeFile("/etc/hosts", localHosts)
		if err != nil {
			return nil, err
		}
		return append([]byte("# Hosts file managed by criserver (host network).\n"), node...), nil
	}
	file := bytes.NewBufferString("# Hosts file managed by criserver (pod network).\n" + localHosts)
	if hostname == "" {
		return file.Bytes(), nil
	}
	if strings.ContainsAny(hostname, lineBreaks) {
		return nil, errclass.Invalid.Errorf("hostname %q holds a line break", hostname)
	}
	if !isWord(hostname) {
		logrus.Warnf("hostname %q is left out of the pod's /etc/hosts, where it would read as another name", hostname)
		return file.Bytes(), nil
	}
	for _, ip := range ips {
		fmt.Fprintf(file, "%s\t%s\n", ip, hostname)
	}
	return file.Bytes(), nil
}

// ResolvConf returns a pod's /etc/resolv.conf, which is the node's if config is nil.
// Odd values are written as they are: kubelet copies them unchecked from the node's file, and resolvers skip what they cannot read.
func ResolvConf(config *runtimeapi.DNSConfig) ([]byte, error) {
	if config == nil {
		return readNodeFile("/etc/resolv.conf", "")
	}
	searches, err := dnsValues("searches", config.GetSearches(), isWord)
	if err != nil {
		return nil, err
	}
	servers, err := dnsValues("servers", config.GetServers(), isAddress)
	if err != nil {
		return nil, err
	}
	options, err := dnsValues("options", config.GetOptions(), isWord)
	if err != nil {
		return nil, err
	}
	var file bytes.Buffer
	if len(searches) > 0 {
		fmt.Fprintf(&file, "search %s\n", strings.Join(searches, " "))
	}
	for _, server := range servers {
		fmt.Fprintf(&file, "nameserver %s\n", server)
	}
	if len(options) > 0 {
		fmt.Fprintf(&file, "options %s\n", strings.Join(options, " "))
	}
	return file.Bytes(), nil
}

// dnsValues refuses a value that would add a line, and warns of one that is not well formed.
func dnsValues(field string, given []string, wellFormed func(string) bool) ([]string, error) {
	values := make([]string, len(given))
	for i, value := range given {
		// A YAML block scalar ends in a line break, and Kubernetes does not check an option's value.
		values[i] = strings.TrimRight(value, lineBreaks)
		if strings.ContainsAny(values[i], lineBreaks) {
			return nil, errclass.Invalid.Errorf("dns_config.%s[%d] %q holds a line break", field, i, value)
		}
		if !wellFormed(values[i]) {
			logrus.Warnf("dns_config.%s[%d] %q is malformed, and the pod's resolver may ignore it (check the pod's dnsConfig and the node's resolv.conf)", field, i, value)
		}
	}
	return values, nil
}

func isAddress(text string) bool {
	_, err := netip.ParseAddr(text)
	return err == nil && isWord(text)
}

func isWord(text string) bool {
	return !strings.ContainsFunc(text, func(r rune) bool { return unicode.IsSpace(r) || unicode.IsControl(r) || r == '#' })
}

func readNodeFile(path, ifMissing string) ([]byte, error) {
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return []byte(ifMissing), nil
	}
	if err != nil {
		return nil, fmt.Errorf("copy the node's file for the pod: %w", err)
	}
	return text, nil
}
