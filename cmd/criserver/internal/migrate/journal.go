package migrate

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"github.com/criserver/criserver/cmd/criserver/internal/migrate/node"
)

const (
	// Directory holds the journal. It is outside the server's root directory, which an operator may delete or move.
	Directory   = "/var/lib/criserver-migrate"
	journalFile = Directory + "/journal.json"
	// journalVersion is raised by any change but a new optional field. Every later release reads every earlier one.
	journalVersion = 1
)

type phase string

const (
	moving phase = "moving"
	moved  phase = "moved"
	// undoing is the way back from an unfinished move. It leaves adopted pods running where it can.
	undoing     phase = "undoing"
	rollingBack phase = "rolling-back"
)

// oldServer is the kind of server that a node leaves.
type oldServer string

const (
	criDockerd oldServer = "cri-dockerd"
	plugin     oldServer = "containerd"
)

func (s oldServer) String() string {
	if s == plugin {
		return "containerd's CRI plugin"
	}
	return string(s)
}

// journal is the stored state of a move. It is saved before each step, and deleted at the end of the way back.
type journal struct {
	Version int   `json:"version"`
	Phase   phase `json:"phase"`
	// Step and BackStep are the last that were begun in each direction.
	Step     stepName `json:"step"`
	BackStep stepName `json:"backStep,omitempty"`

	From    oldServer `json:"from"`
	Backend string    `json:"backend"`
	Adopt   bool      `json:"adopt,omitempty"`
	// OldEndpoint is spelt as kubelet had it.
	OldEndpoint string `json:"oldEndpoint"`
	Endpoint    string `json:"endpoint"`
	// NoNetwork is set if the old server had no pod network either.
	NoNetwork bool `json:"noNetwork,omitempty"`
	// Handlers are the runtime handlers that running pods named when the move was planned.
	Handlers []string `json:"handlers,omitempty"`

	Kubelet kubeletFacts `json:"kubelet"`
	// OldUnits are the old server's. They and CriserverUnits are as they were before the move.
	OldUnits       []unitState `json:"oldUnits"`
	CriserverUnits []unitState `json:"criserverUnits"`
	// ContainerdUnit is set if the move turns the plugin off.
	ContainerdUnit string `json:"containerdUnit,omitempty"`

	// SettingsFiles begin with config.yaml.
	SettingsFiles []change `json:"settingsFiles"`
	PluginFiles   []change `json:"pluginFiles,omitempty"`
	KubeletFiles  []change `json:"kubeletFiles"`

	// Pods ran when kubelet was stopped, during the boot Boot. IDs are of all sandboxes and containers at that time.
	Pods []expectedPod `json:"pods,omitempty"`
	Boot string        `json:"boot,omitempty"`
	IDs  []string      `json:"ids,omitempty"`
}

type kubeletFacts struct {
	Unit      string `json:"unit"`
	Directory string `json:"directory"`
	// Sources are the files that could name its endpoint.
	Sources []string `json:"sources"`
}

type unitState struct {
	Name    string `json:"name"`
	Enabled bool   `json:"enabled,omitempty"`
	Active  bool   `json:"active,omitempty"`
}

// readJournal returns nil if there is none.
func readJournal(files node.Files) (*journal, error) {
	content, err := files.Read(journalFile)
	if err != nil || content == nil {
		return nil, err
	}
	// The version is read alone, since another one's fields may have other types.
	var header struct{ Version int }
	if err := json.Unmarshal(content.Data, &header); err == nil && header.Version > journalVersion {
		return nil, fmt.Errorf("%s has version %d, and this release reads up to %d (use the release that wrote it)", journalFile, header.Version, journalVersion)
	}
	j := &journal{}
	if err = json.Unmarshal(content.Data, j); err == nil {
		err = j.validate()
	}
	if err != nil {
		return nil, fmt.Errorf("%s is damaged (restore it, or move the node by hand, as docs/migration.md says): %w", journalFile, err)
	}
	return j, nil
}

func (j *journal) validate() error {
	switch {
	case j.Version < 1 || j.Kubelet.Unit == "" || len(j.OldUnits) == 0 || len(j.SettingsFiles) == 0 || j.SettingsFiles[0].New == nil:
		return errors.New("it lacks its version, units or settings")
	case !slices.Contains([]phase{moving, moved, undoing, rollingBack}, j.Phase):
		return fmt.Errorf("there is no phase %q", j.Phase)
	case indexOf(j.forwardSteps(), j.Step) < 0 || j.BackStep != "" && indexOf(j.backSteps(), j.BackStep) < 0:
		return fmt.Errorf("there is no step %q", cmp.Or(j.BackStep, j.Step))
	}
	return nil
}

func (j *journal) save(files node.Files) error {
	data, err := json.MarshalIndent(j, "", "  ")
	if err == nil {
		// A saved file may hold a registry's login.
		err = files.Write(journalFile, &node.Content{Data: append(data, '\n'), Mode: 0o600})
	}
	if err != nil {
		return fmt.Errorf("save the journal: %w", err)
	}
	return nil
}

func (j *journal) goingBack() bool { return j.Phase == undoing || j.Phase == rollingBack }

// began reports whether the move came as far as a step.
func (j *journal) began(name stepName) bool {
	steps := j.forwardSteps()
	index := indexOf(steps, name)
	return index >= 0 && index <= indexOf(steps, j.Step)
}

func (j *journal) status() string {
	switch j.Phase {
	case moved:
		return fmt.Sprintf("This node was moved from %s to criserver on %s. criserver migrate --rollback returns it.", j.From, j.Backend)
	case moving:
		return fmt.Sprintf("A move from %s to criserver is at the step %s. If it was cut short, --apply finishes it, and --rollback undoes it.", j.From, j.Step)
	}
	return fmt.Sprintf("The way back to %s is at the step %s. If it was cut short, --rollback finishes it.", j.From, j.BackStep)
}

// unitNames returns the names of the units that pass a test.
func unitNames(units []unitState, keep func(unitState) bool) (names []string) {
	for _, unit := range units {
		if keep(unit) {
			names = append(names, unit.Name)
		}
	}
	return names
}

func every(unitState) bool            { return true }
func wasEnabled(unit unitState) bool  { return unit.Enabled }
func wasDisabled(unit unitState) bool { return !unit.Enabled }
func wasActive(unit unitState) bool   { return unit.Active }
