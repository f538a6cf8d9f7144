// Package statev1 is format 1 of the records that criserver keeps on disk.
package statev1

//go:generate ../generate.sh
