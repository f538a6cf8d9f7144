package config

import (
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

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

func text(target *string, kind string, parse func(string) (string, error)) *scalar[string] {
	return &scalar[string]{target: target, kind: kind, parse: parse, format: func(s string) string { return s }}
}

func choice(target *string, valid ...string) value {
	return text(target, "string", func(given string) (string, error) {
		if lower := strings.ToLower(given); slices.Contains(valid, lower) {
			return lower, nil
		}
		named := slices.DeleteFunc(slices.Clone(valid), func(s string) bool { return s == "" })
		return "", fmt.Errorf("%q is not one of %s (nearest: %s)", given, strings.Join(named, ", "), nearest(given, named))
	})
}

func path(target *string) value {
	setting := text(target, "path", parsePath)
	setting.parseInFile = parseAbsolutePath
	return setting
}

func optionalPath(target *string) value {
	setting := text(target, "path", optional(parsePath))
	setting.parseInFile = optional(parseAbsolutePath)
	return setting
}

func paths(target *[]string) value {
	return &list{target: target, kind: "paths", parse: parsePath, parseInFile: parseAbsolutePath}
}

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

// parseAbsolutePath is for the file, where it is unclear what a relative path would start from.
func parseAbsolutePath(given string) (string, error) {
	if !filepath.IsAbs(given) {
		return "", fmt.Errorf("%q is not an absolute path", given)
	}
	return filepath.Clean(given), nil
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

func parseNamespace(given string) (string, error) {
	if identifiers.Validate(given) != nil {
		return "", fmt.Errorf("%q is not a name of letters and digits, joined by single dots, dashes or underscores", given)
	}
	return given, nil
}

func parseOptionalName(given string) (string, error) { return optional(parseNamespace)(given) }

func parseImage(given string) (string, error) {
	if _, err := reference.ParseNormalizedNamed(given); err != nil {
		return "", fmt.Errorf("%q is not an image name: %w", given, err)
	}
	return given, nil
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

func parseMetricsAddress(given string) (string, error) { return optional(parseHostPort)(given) }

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

func boolean(target *bool) value {
	return &scalar[bool]{target: target, kind: "bool", format: strconv.FormatBool, parse: func(given string) (bool, error) {
		switch strings.ToLower(given) {
		case "true", "t", "yes", "on", "1":
			return true, nil
		case "false", "f", "no", "off", "0":
			return false, nil
		}
		return false, fmt.Errorf("%q is not true or false (nearest: %s)", given, nearest(given, []string{"true", "false"}))
	}}
}

func duration(target *time.Duration) value {
	return &scalar[time.Duration]{target: target, kind: "duration", format: time.Duration.String, parse: func(given string) (time.Duration, error) {
		parsed, err := time.ParseDuration(given)
		if err != nil || parsed <= 0 {
			return 0, fmt.Errorf("%q is not a time above zero with its unit, such as 90s or 2m", given)
		}
		return parsed, nil
	}}
}

func size(target *int64, least int64) value {
	format := func(bytes int64) string { return resource.NewQuantity(bytes, resource.BinarySI).String() }
	return &scalar[int64]{target: target, kind: "size", format: format, parse: func(given string) (int64, error) {
		quantity, err := resource.ParseQuantity(given)
		if err != nil {
			return 0, fmt.Errorf("%q is not a size, such as 64Mi or 1Gi", given)
		}
		if quantity.CmpInt64(least) < 0 || quantity.CmpInt64(math.MaxInt64) >= 0 {
			return 0, fmt.Errorf("%q is out of range: give at least %s, and a unit such as Mi", given, format(least))
		}
		return quantity.Value(), nil
	}}
}

func share(target *float64) value {
	format := func(fraction float64) string { return strconv.FormatFloat(fraction*100, 'g', 12, 64) + "%" }
	return &scalar[float64]{target: target, kind: "percent", format: format, parse: func(given string) (float64, error) {
		digits, isPercent := strings.CutSuffix(given, "%")
		number, err := strconv.ParseFloat(strings.TrimSpace(digits), 64)
		switch {
		case err == nil && isPercent && number > 0 && number <= 100:
			return number / 100, nil
		case err == nil && !isPercent && number > 0 && number < 1:
			return number, nil
		}
		return 0, fmt.Errorf("%q is not a share above 0%% and up to 100%%, such as 2%%", given)
	}}
}
