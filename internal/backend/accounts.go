package backend

import (
	"io/fs"

	"github.com/criserver/criserver/internal/errclass"
)

// Load fills the accounts from an image. read returns nil for a missing file.
func (a *Accounts) Load(read func(name string) ([]byte, error)) (err error) {
	if a.Passwd, err = read("/etc/passwd"); err != nil {
		return err
	}
	a.Group, err = read("/etc/group")
	return err
}

// CheckAccountsFile refuses a file of an image that must not be opened: a FIFO would hang its reader, a
// device would be the node's, and a huge file would fill our memory.
func CheckAccountsFile(name string, mode fs.FileMode, size int64) error {
	switch {
	case !mode.IsRegular():
		return errclass.Invalid.Errorf("the image's %s is not a regular file", name)
	case size > MaxAccountsFile:
		return errclass.Invalid.Errorf("the image's %s is larger than the limit of %d MiB", name, MaxAccountsFile>>20)
	}
	return nil
}
