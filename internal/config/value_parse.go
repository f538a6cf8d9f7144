package config

import (
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"
	"path/filepath"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/containerd/containerd/v2/pkg/identifiers"
	"github.com/distribution/reference"
	"k8s.io/apimachinery/pkg/api/resource"
)

// Inherited is the endpoint that means the sockets passed by systemd.
const Inherited = "fd://"

const (
	unixScheme = "unix://"
	// maxSocketPath is what fits sockaddr_un.
	maxSocketPath = 107
)

// SocketPath returns the path in a unix:// endpoint.
func SocketPath(endpoint string) string { return strings.TrimPrefix(endpoint, unixScheme) }

// optional makes a parser accept the empty text too.
func optional(parse func(string) (string, error)) func(string) (string, error) {
	return func(given string) (string, error) {
		if given == "" {
			return "", nil
		}
		return parse(given)
	}
}

func parsePath(given string) (string, error) {
	if given == "" {
		return "", errors.New("the path is empty")
	}
	return filepath.Abs(given)
}

func parseSocket(given string) (string, error) {
	socket := SocketPath(given)
	if !filepath.IsAbs(socket) {
		return "", fmt.Errorf("%q is not a local socket (use unix:///absolute/path)", given)
	}
	if socket = filepath.Clean(socket); len(socket) > maxSocketPath {
		return "", fmt.Errorf("%q is longer than the %d bytes that a socket's path may have", socket, maxSocketPath)
	}
	return unixScheme + socket, nil
}

func parseListenEndpoint(given string) (string, error) {
	if given == Inherited {
		return given, nil
	}
	if strings.HasPrefix(given, Inherited) {
		return "", fmt.Errorf("%q selects one of systemd's sockets (use %s, which serves them all)", given, Inherited)
	}
	return parseSocket(given)
}

func parseName(given string) (string, error) {
	if identifiers.Validate(given) != nil {
		return "", fmt.Errorf("%q is not a name of letters and digits, joined by single dots, dashes or underscores", given)
	}
	return given, nil
}

func parseImage(given string) (string, error) {
	if _, err := reference.ParseNormalizedNamed(given); err != nil {
		return "", fmt.Errorf("%q is not an image name: %w", given, err)
	}
	return given, nil
}

// parseImagePattern takes an image's name, or the start of one followed by *.
func parseImagePattern(given string) (string, error) {
	prefix, isPrefix := strings.CutSuffix(given, "*")
	if strings.Contains(prefix, "*") || isPrefix && strings.ContainsFunc(prefix, unicode.IsSpace) {
		return "", fmt.Errorf("%q is not an image name, or the start of one followed by *, such as registry.k8s.io/*", given)
	}
	if isPrefix {
		return given, nil
	}
	return parseImage(given)
}

func parseCIDR(given string) (string, error) {
	if _, err := netip.ParsePrefix(given); err != nil {
		return "", fmt.Errorf("%q is not an address range, such as 10.244.0.0/24", given)
	}
	return given, nil
}

func parseStreamingAddress(given string) (string, error) {
	if given == "" {
		return defaultStreamingAddress, nil
	}
	if address, err := netip.ParseAddr(given); err == nil {
		return net.JoinHostPort(address.String(), "0"), nil
	}
	return parseHostPort(given)
}

func parseHostPort(given string) (string, error) {
	_, port, err := net.SplitHostPort(given)
	if err == nil {
		_, err = strconv.ParseUint(port, 10, 16)
	}
	if err != nil {
		return "", fmt.Errorf("%q is not a host and port, such as 127.0.0.1:9344", given)
	}
	return given, nil
}

// parseBool accepts YAML's spellings as well as those of strconv.ParseBool.
func parseBool(given string) (bool, error) {
	switch strings.ToLower(given) {
	case "true", "t", "yes", "on", "1":
		return true, nil
	case "false", "f", "no", "off", "0":
		return false, nil
	}
	return false, fmt.Errorf("%q is not true or false (nearest: %s)", given, nearest(given, []string{"true", "false"}))
}

func parseDuration(given string) (time.Duration, error) {
	parsed, err := time.ParseDuration(given)
	if err != nil || parsed <= 0 {
		return 0, fmt.Errorf("%q is not a time above zero with its unit, such as 90s or 2m", given)
	}
	return parsed, nil
}

func parseSpoolSize(given string) (int64, error) { return parseSize(given, minSpoolSize) }

func parseRangeSize(given string) (int64, error) {
	size, err := parseSize(given, minRangeSize)
	if size > maxRangeSize {
		return 0, fmt.Errorf("%q is out of range: ranges are kept in memory, so give at most %s", given, formatSize(maxRangeSize))
	}
	return size, err
}

func parseCount(least int) func(string) (int, error) {
	return func(given string) (int, error) {
		count, err := strconv.Atoi(given)
		if err != nil || count < least || count > maxAtOnce {
			return 0, fmt.Errorf("%q is not a whole number from %d to %d", given, least, maxAtOnce)
		}
		return count, nil
	}
}

// parseLogLineSize takes -1, which is containerd's way to say "no limit", as well as 0.
func parseLogLineSize(given string) (int64, error) {
	if given == "0" || given == "-1" {
		return 0, nil
	}
	return parseSize(given, minLogLineSize)
}

func parseSize(given string, least int64) (int64, error) {
	quantity, err := resource.ParseQuantity(given)
	if err != nil {
		return 0, fmt.Errorf("%q is not a size, such as 64Mi or 1Gi", given)
	}
	if quantity.CmpInt64(least) < 0 || quantity.CmpInt64(math.MaxInt64) >= 0 {
		return 0, fmt.Errorf("%q is out of range: give at least %s, and a unit such as Mi", given, formatSize(least))
	}
	return quantity.Value(), nil
}

func formatSize(bytes int64) string { return resource.NewQuantity(bytes, resource.BinarySI).String() }

// parseShare reads "2%" or "0.02". It refuses a bare number from 1 up, which could be meant either way.
func parseShare(given string) (float64, error) {
	digits, isPercent := strings.CutSuffix(given, "%")
	number, err := strconv.ParseFloat(strings.TrimSpace(digits), 64)
	switch {
	case err == nil && isPercent && number > 0 && number <= 100:
		return number / 100, nil
	case err == nil && !isPercent && number > 0 && number < 1:
		return number, nil
	}
	return 0, fmt.Errorf("%q is not a share above 0%% and up to 100%%, such as 2%%", given)
}

func formatShare(fraction float64) string {
	return strconv.FormatFloat(fraction*100, 'g', 12, 64) + "%"
}
