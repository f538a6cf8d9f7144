package network

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/criserver/criserver/internal/cniconf"
)

// checkTimeout is short, because a person waits for the report. It decides nothing about pods.
const checkTimeout = 20 * time.Second

// Report describes the node's CNI configuration.
type Report struct {
	File       string   `json:"file"`
	Network    string   `json:"network"`
	CNIVersion string   `json:"cniVersion"`
	Plugins    []Plugin `json:"plugins"`
}

// Plugin is one program that the configuration needs. Path is empty if it was not found.
type Plugin struct {
	Type string `json:"type"`
	Path string `json:"path"`
}

// Check reads the configuration afresh, and asks each plugin for its VERSION and STATUS, which
// change nothing. The error joins every fault, and the report holds what could be learnt.
// A template that is yet to be written stands in for the configuration, and gets no STATUS.
func (c *CNI) Check(ctx context.Context) (Report, error) {
	file, list, err := cniconf.Read(c.options.ConfDir)
	sample := c.awaitsTemplate(err)
	if sample {
		file = c.options.ConfTemplate
		list, err = cniconf.Template(file).Sample()
	}
	if err != nil {
		return Report{File: file}, err
	}
	report := Report{File: file, Network: list.Name, CNIVersion: cmp.Or(list.CNIVersion, "0.1.0")}
	var faults []error
	for _, config := range list.Plugins {
		plugin := Plugin{Type: config.Network.Type}
		if plugin.Path, err = findPlugin(plugin.Type, c.options.BinDirs); err == nil {
			err = c.checkVersion(ctx, plugin, report.CNIVersion)
		}
		report.Plugins, faults = append(report.Plugins, plugin), append(faults, err)
		if ipam := config.Network.IPAM.Type; ipam != "" {
			path, err := findPlugin(ipam, c.options.BinDirs)
			if err == nil || needsIPAMBinary(config) {
				report.Plugins, faults = append(report.Plugins, Plugin{Type: ipam, Path: path}), append(faults, err)
			}
		}
	}
	if err := errors.Join(faults...); err != nil || sample {
		return report, err
	}
	ctx, cancel := withLimit(ctx, checkTimeout)
	defer cancel()
	return report, c.status(ctx, file, list)
}

func (c *CNI) checkVersion(ctx context.Context, plugin Plugin, wanted string) error {
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	info, err := c.plugins.GetVersionInfo(ctx, plugin.Type)
	if err != nil {
		return fmt.Errorf("CNI plugin %s fails VERSION: %w", plugin.Path, err)
	}
	if supported := info.SupportedVersions(); !slices.Contains(supported, wanted) {
		return fmt.Errorf("CNI plugin %s supports cniVersion %s, but not %s: upgrade it, or lower cniVersion", plugin.Path, strings.Join(supported, ", "), wanted)
	}
	return nil
}
