package migrate

import (
	"bytes"
	"fmt"
	"path/filepath"

	"github.com/criserver/criserver/cmd/criserver/internal/convert"
	"github.com/criserver/criserver/cmd/criserver/internal/migrate/kubelet"
	"github.com/criserver/criserver/cmd/criserver/internal/migrate/node"
)

// keptDirectory receives a copy of each file whose later edits the way back overwrites.
const keptDirectory = Directory + "/kept"

// change is the replacement of one file.
type change struct {
	Path   string        `json:"path"`
	Former *node.Content `json:"former"`
	New    *node.Content `json:"new"`
	// Begun is saved before the file is written. Until then any other content is someone else's, and stays.
	Begun bool `json:"begun,omitempty"`
}

func (m *Mover) planChange(path string, content *node.Content) (change, error) {
	former, err := m.Files.Read(path)
	return change{Path: path, Former: former, New: content}, err
}

func (m *Mover) planChanges(files []convert.File) (changes []change, err error) {
	for _, file := range files {
		c, err := m.planChange(file.Path, &node.Content{Data: file.Content, Mode: file.Mode})
		if err != nil {
			return nil, err
		}
		changes = append(changes, c)
	}
	return changes, nil
}

func sameData(a, b *node.Content) bool {
	return (a == nil) == (b == nil) && (a == nil || bytes.Equal(a.Data, b.Data))
}

func paths(changes []change) (all []string) {
	for _, c := range changes {
		all = append(all, c.Path)
	}
	return all
}

// write carries out changes that are part of the journal.
func (v *move) write(changes []change) error {
	for i := range changes {
		c := &changes[i]
		present, err := v.Files.Read(c.Path)
		if err != nil {
			return err
		}
		if !sameData(present, c.Former) && !sameData(present, c.New) {
			return fmt.Errorf("%s has changed since the move was planned (run --apply again, to plan anew)", c.Path)
		}
		c.Begun = true
		if err := v.save(v.Files); err != nil {
			return err
		}
		if err := v.Files.Write(c.Path, c.New); err != nil {
			return err
		}
	}
	return nil
}

// restore puts the former files back. edited is called instead for one that has changed since the move wrote it.
func (v *move) restore(changes []change, edited func(c change, present *node.Content) error) error {
	for _, c := range changes {
		if !c.Begun {
			continue
		}
		present, err := v.Files.Read(c.Path)
		switch {
		case err != nil:
		case sameData(present, c.New):
			err = v.Files.Write(c.Path, c.Former)
		case sameData(present, c.Former):
			err = v.Files.RemoveDrafts(c.Path)
		default:
			err = edited(c, present)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// keepCopy restores a file, and saves its edits for the operator to merge.
func (v *move) keepCopy(c change, present *node.Content) error {
	if present != nil {
		kept := filepath.Join(keptDirectory, c.Path)
		if err := v.Files.Write(kept, present); err != nil {
			return err
		}
		v.detail("warning: %s was edited after the move, and is now as it was before. The edited file is %s.", c.Path, kept)
	}
	return v.Files.Write(c.Path, c.Former)
}

// restoreKubeletFiles keeps later edits, since kubeadm rewrites these files at each upgrade, and may have copied the
// endpoint to one that the move did not change.
func (v *move) restoreKubeletFiles() error {
	if err := v.restore(v.KubeletFiles, func(change, *node.Content) error { return nil }); err != nil {
		return err
	}
	for _, path := range v.Kubelet.Sources {
		content, err := v.Files.Read(path)
		if err != nil {
			return err
		}
		if content == nil {
			continue
		}
		restored := kubelet.Restore(content.Data, v.Endpoint, v.OldEndpoint)
		if bytes.Equal(restored, content.Data) {
			continue
		}
		content.Data = restored
		if err := v.Files.Write(path, content); err != nil {
			return err
		}
	}
	return nil
}
