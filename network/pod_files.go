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
	if !isWord(hostname) {
		return nil, errclass.Invalid.Errorf("hostname %q holds a space, a control character or a comment sign", hostname)
	}
	for _, ip := range ips {
		fmt.Fprintf(file, "%s\t%s\n", ip, hostname)
	}
	return file.Bytes(), nil
}

// ResolvConf returns a pod's /etc/resolv.conf, which is the node's if config is nil.
func ResolvConf(config *runtimeapi.DNSConfig) ([]byte, error) {
	if config == nil {
		return readNodeFile("/etc/resolv.conf", "")
	}
	var file bytes.Buffer
	if err := writeWords(&file, "search", "searches", config.GetSearches()); err != nil {
		return nil, err
	}
	for i, server := range config.GetServers() {
		if _, err := netip.ParseAddr(server); err != nil || !isWord(server) {
			return nil, errclass.Invalid.Errorf("dns_config.servers[%d] %q is not an IP address", i, server)
		}
		fmt.Fprintf(&file, "nameserver %s\n", server)
	}
	if err := writeWords(&file, "options", "options", config.GetOptions()); err != nil {
		return nil, err
	}
	return file.Bytes(), nil
}

func writeWords(file *bytes.Buffer, keyword, field string, words []string) error {
	for i, word := range words {
		if strings.ContainsFunc(word, unicode.IsControl) {
			return errclass.Invalid.Errorf("dns_config.%s[%d] %q holds a control character", field, i, word)
		}
	}
	if len(words) > 0 {
		fmt.Fprintf(file, "%s %s\n", keyword, strings.Join(words, " "))
	}
	return nil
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
