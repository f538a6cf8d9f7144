package backend

import (
	"fmt"
	"strings"
)

// NameStrangers names a few of another server's containers, which keeps a message readable.
func NameStrangers(names []string) string {
	const named = 5
	if len(names) <= named {
		return strings.Join(names, ", ")
	}
	return fmt.Sprintf("%s and %d more", strings.Join(names[:named], ", "), len(names)-named)
}
