package cridockerd

import (
	"cmp"
	"context"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/docker/docker/api/types/container"
	"github.com/docker/docker/api/types/filters"
	"github.com/docker/docker/client"

	"github.com/criserver/criserver/internal/backend"
)

// A member is a container of some CRI server's pod.
type member struct {
	id, name, podID string
	pause, running  bool
	// owner is empty unless a criserver made it.
	owner string
	// pod is the pod's namespace and name, for messages.
	pod string
}

// members lists the containers that are named and labelled as a pod's. Labels alone prove nothing: an
// image that was committed from a pod's container passes them on to anyone's containers.
func members(ctx context.Context, api *client.Client) ([]member, error) {
	summaries, err := api.ContainerList(ctx, container.ListOptions{All: true, Filters: filters.NewArgs(filters.Arg("label", LabelType))})
	if err != nil {
		return nil, fmt.Errorf("list Docker's containers: %w", err)
	}
	var all []member
	for _, summary := range summaries {
		i := slices.IndexFunc(summary.Names, func(name string) bool { return strings.HasPrefix(name, NamePrefix) })
		if i < 0 {
			continue
		}
		labels := summary.Labels
		m := member{
			id: summary.ID, name: summary.Names[i][1:], podID: labels[backend.LabelPodID], owner: labels[backend.LabelOwner],
			pause:   labels[LabelType] == TypePause,
			running: slices.Contains([]string{container.StateRunning, container.StatePaused, container.StateRestarting}, summary.State),
		}
		if m.pod = cmp.Or(path.Join(labels[backend.LabelPodNamespace], labels[backend.LabelPodName]), m.name); m.pause {
			m.podID = m.id
		}
		all = append(all, m)
	}
	return all, nil
}

// unknown groups, by pod ID, the containers of cri-dockerd's pods that have no record yet.
func (n *Node) unknown(ctx context.Context, api *client.Client, known func(id string) bool) (map[string][]member, error) {
	all, err := members(ctx, api)
	pods := map[string][]member{}
	for _, m := range all {
		// Our own pause container stays in, or what cri-dockerd has added to its pod would seem to be a pod that has lost one.
		if (m.owner != n.options.Owner || m.pause) && !known(m.id) {
			pods[m.podID] = append(pods[m.podID], m)
		}
	}
	for id, pod := range pods {
		if !slices.ContainsFunc(pod, func(m member) bool { return m.owner == "" }) {
			delete(pods, id) // It is a criserver's.
		}
	}
	return pods, err
}

// Pending reports whether cri-dockerd has any container that is not known.
func (n *Node) Pending(ctx context.Context, known func(id string) bool) (bool, error) {
	api, err := n.docker()
	if err != nil {
		return false, err
	}
	defer api.Close()
	pods, err := n.unknown(ctx, api, known)
	return len(pods) > 0, err
}

// Running names the running containers of any CRI server's pods on Docker.
func (n *Node) Running(ctx context.Context) ([]string, error) {
	api, err := n.docker()
	if err != nil {
		return nil, err
	}
	defer api.Close()
	all, err := members(ctx, api)
	return running(all), err
}

func running(all []member) (names []string) {
	for _, m := range all {
		if m.running {
			names = append(names, m.name)
		}
	}
	return names
}
