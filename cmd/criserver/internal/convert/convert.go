// Package convert turns the settings of cri-dockerd, or of containerd's CRI plugin, into criserver's.
//
// It changes nothing on the node. It returns the files to write, and names each setting that they do not carry.
// Every value goes through package config's own parser, so a file from here loads.
package convert

import "io/fs"

// Target is the criserver that the node moves to.
type Target struct {
	// Backend is config.Docker or config.Containerd.
	Backend string
	// ConfigFile is where config.yaml goes. Other generated files go beside it.
	ConfigFile string
	// CgroupDriver is Docker's, if it is known. A move from cri-dockerd to containerd keeps it, since kubelet has it too.
	CgroupDriver string
	// Docker is the one that such a move leaves, or nil if it could not be asked.
	Docker *Docker
}

// File is a file to write. Its directory may not exist yet.
type File struct {
	Path    string
	Content []byte
	Mode    fs.FileMode
	// Secret content must never be printed.
	Secret bool
}

// Dropped is a setting of the old server that is not carried over. Value is empty for a secret.
type Dropped struct{ Setting, Value, Reason string }

// Result is the outcome for one node.
type Result struct {
	// Files begin with config.yaml.
	Files   []File
	Dropped []Dropped
	// Differences say what will differ for this node, in one sentence each.
	Differences []string
}
