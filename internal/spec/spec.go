// Package spec turns a CRI request into a resolved container: its user, command, signals, limits,
// confinement and mounts. It asks no daemon, so both backends get the same answer.
package spec
