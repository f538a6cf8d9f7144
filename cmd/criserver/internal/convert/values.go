package convert

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"
)

// sameValue compares two values as they are printed, and knows that 4h is 4h0m0s.
func sameValue(a, b string) bool {
	first, errA := time.ParseDuration(a)
	second, errB := time.ParseDuration(b)
	return a == b || errA == nil && errB == nil && first == second
}

// show prints a decoded TOML value. An empty list is the empty text.
func show(value any) string {
	switch value := value.(type) {
	case nil:
		return ""
	case []any:
		items := make([]string, len(value))
		for i, item := range value {
			items[i] = show(item)
		}
		return strings.Join(items, ", ")
	}
	return fmt.Sprint(value)
}

// isZero is true of what containerd prints for a key that has no value.
func isZero(shown string) bool { return shown == "" || shown == "false" || sameValue(shown, "0") }

var secretName = regexp.MustCompile(`(?i)auth|cred|header|passw|secret|token|(^|[._-])key$|registry\.configs`)

// unlessSecret hides a value whose name suggests a login.
func unlessSecret(name, value string) string {
	if secretName.MatchString(name) {
		return ""
	}
	return value
}

// loginInKey matches a quoted key up to the end of the login in it, and captures its scheme.
var loginInKey = regexp.MustCompile(`"(\w+://)?(?:[^"\\]|\\.)*@`)

// withoutLogins hides the login of an address, with or without a scheme, in a setting's name and in its value.
func withoutLogins(dropped Dropped) Dropped {
	dropped.Setting = loginInKey.ReplaceAllString(dropped.Setting, `"${1}***@`)
	// The @ before an image's digest ends no login.
	if strings.Count(dropped.Value, "@") > strings.Count(dropped.Value, "@sha256:") {
		dropped.Value = ""
	}
	return dropped
}

var bareKey = regexp.MustCompile(`^[A-Za-z0-9_-]+$`)

// dotted writes a path of keys as TOML does.
func dotted(path ...string) string {
	parts := make([]string, len(path))
	for i, part := range path {
		if parts[i] = part; !bareKey.MatchString(part) {
			parts[i] = strconv.Quote(part)
		}
	}
	return strings.Join(parts, ".")
}
