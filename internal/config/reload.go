package config

import (
	"reflect"

	"github.com/spf13/pflag"
)

// Reloaded returns c with next's values of the settings that a running server can change. It also names
// the other settings in which the two differ, which take a restart.
func (c *Config) Reloaded(next *Config) (effective *Config, needRestart []string) {
	effective = new(*c)
	effective.RuntimeHandlers, effective.DefaultRuntimeHandler = next.RuntimeHandlers, next.DefaultRuntimeHandler
	effective.ContainerdHostsDirs, effective.CredentialsFile, effective.GlobalCredentialsFile = next.ContainerdHostsDirs, next.CredentialsFile, next.GlobalCredentialsFile
	effective.PinnedImages, effective.DiscardUnpackedLayers = next.PinnedImages, next.DiscardUnpackedLayers
	effective.LogLevel, effective.Warnings = next.LogLevel, next.Warnings

	wanted := next.flags()
	effective.flags().VisitAll(func(flag *pflag.Flag) {
		if !reflect.DeepEqual(printable(flag.Value), printable(wanted.Lookup(flag.Name).Value)) {
			needRestart = append(needRestart, flag.Name)
		}
	})
	return effective, needRestart
}
