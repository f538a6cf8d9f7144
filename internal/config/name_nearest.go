package config

import (
	"slices"
	"strings"
)

// nearest returns the valid name that is the fewest edits from given. Case and word separators do
// not count, so that cniBinDir and cni_bin_dir find cni-bin-dir.
func nearest(given string, valid []string) string {
	fold := strings.NewReplacer("-", "", "_", "", " ", "")
	given = fold.Replace(strings.ToLower(given))
	return slices.MinFunc(valid, func(a, b string) int {
		return editDistance(given, fold.Replace(a)) - editDistance(given, fold.Replace(b))
	})
}

// editDistance counts the bytes to delete and insert. Unlike Levenshtein's, it keeps a name close to
// a shortened form of itself.
func editDistance(a, b string) int {
	common := make([]int, len(b)+1)
	for i := range len(a) {
		diagonal := 0
		for j := range len(b) {
			above := common[j+1]
			if a[i] == b[j] {
				common[j+1] = diagonal + 1
			} else {
				common[j+1] = max(above, common[j])
			}
			diagonal = above
		}
	}
	return len(a) + len(b) - 2*common[len(b)]
}
