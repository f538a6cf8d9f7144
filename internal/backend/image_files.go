package backend

// MaxAccountsFile is the most that is read of an image's /etc/passwd or /etc/group.
const MaxAccountsFile = 10 << 20

// Accounts are an image's /etc/passwd and /etc/group. A missing file is empty. Links are followed
// inside the image. One that is too large, or is no regular file, is an Invalid error.
type Accounts struct{ Passwd, Group []byte }

// Readlink describes one file in an image. The path is absolute and clean, and none of its parents is a link.
type Readlink func(path string) (Entry, error)

// Entry is what matters of a file to a path that passes through it. It is zero for an absent file.
type Entry struct {
	Dir bool
	// Link is the text of a symbolic link.
	Link string
}
