package image

import (
	"slices"
	"strings"

	"github.com/distribution/reference"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/errclass"
)

const (
	idPrefix = "sha256:"
	idDigits = 64
	// A shorter word, such as "db", is far more likely a mistyped name than the start of an ID.
	minIDDigits = 3
	// maxReferenceBytes is well above the longest host name, repository, tag and digest together.
	maxReferenceBytes = 4096
)

// A name is what a user's text can mean to the store. A word of hex digits can mean both.
type name struct {
	text string
	// reference is fully qualified, with a tag or a digest, and repository is its path.
	reference  string
	repository string
	// id is a whole ID, or the first hex digits of one.
	id string
}

func parseName(text string) (name, error) {
	if text == "" {
		return name{}, errclass.Invalid.Errorf("image is empty")
	}
	parsed := name{text: text}
	digits, marked := strings.CutPrefix(text, idPrefix)
	if len(digits) >= minIDDigits && len(digits) <= idDigits && strings.Trim(digits, "0123456789abcdef") == "" {
		if len(digits) == idDigits {
			return name{text: text, id: idPrefix + digits}, nil
		}
		parsed.id = digits
		if marked {
			return parsed, nil
		}
	}
	// Where there are both, the digest decides and the tag is dropped.
	named, err := parseReference(text)
	if err != nil {
		// Text before an "@" may be a login that was pasted into the reference.
		if at := strings.LastIndex(text, "@"); at >= 0 && strings.Contains(text[at:], "/") {
			return name{}, errclass.Invalid.Errorf("image %q is not a valid reference: a login belongs in auth", "..."+text[at:])
		}
		return name{}, errclass.Invalid.Errorf("image %.512q is not a valid reference: %w", text, err)
	}
	parsed.reference, parsed.repository = named.String(), reference.Path(named)
	return parsed, nil
}

// matches reports whether an image has this name. The zero name matches none.
func (n name) matches(image *backend.Image) bool {
	if n.reference == "" {
		return n.id != "" && strings.HasPrefix(strings.TrimPrefix(image.ID, idPrefix), strings.TrimPrefix(n.id, idPrefix))
	}
	return slices.Contains(image.RepoTags, n.reference) || slices.Contains(image.RepoDigests, n.reference)
}

// parseReference checks the length first. The library runs its regular expression before its own check,
// which takes seconds on the megabytes that a request can hold.
func parseReference(text string) (reference.Named, error) {
	if len(text) > maxReferenceBytes {
		return nil, reference.ErrNameTooLong
	}
	return reference.ParseDockerRef(text)
}
