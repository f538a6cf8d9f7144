package host

import "strings"

// OverlayOption returns the value of an overlay mount's option, such as upperdir, or "" if it has none.
func OverlayOption(options []string, name string) string {
	for _, option := range options {
		if value, found := strings.CutPrefix(option, name+"="); found {
			return value
		}
	}
	return ""
}
