package migrate

import (
	"fmt"
	"strings"
)

const (
	writeSettings  stepName = "write-settings"
	checkEarly     stepName = "check-early"
	stopKubelet    stepName = "stop-kubelet"
	recordPods     stepName = "record-pods"
	stopPods       stepName = "stop-pods"
	stopCRIDockerd stepName = "stop-cri-dockerd"
	disablePlugin  stepName = "disable-plugin"
	startCriserver stepName = "start-criserver"
	checkAgain     stepName = "check"
	pointKubelet   stepName = "point-kubelet"
	startKubelet   stepName = "start-kubelet"
	waitForPods    stepName = "wait"

	stopCriserver   stepName = "stop-criserver"
	startOldServer  stepName = "start-old-server"
	restoreSettings stepName = "restore-settings"
)

// optional is a step that a route may leave out.
type optional struct {
	needed bool
	step
}

func needed(all []optional) (steps []step) {
	for _, s := range all {
		if s.needed {
			steps = append(steps, s.step)
		}
	}
	return steps
}

func (j *journal) forwardSteps() []step {
	stop, start := "Stop and remove the pods through "+j.From.String(), "Enable and start criserver"
	if j.Adopt {
		stop, start = "Stop and remove any pod that cannot be adopted", start+", which adopts the pods"
	}
	return needed([]optional{
		{true, step{writeSettings, "Write " + list(paths(j.SettingsFiles)), (*move).writeSettings}},
		{true, step{checkEarly, "Check the node, before any pod is touched", (*move).checkEarly}},
		{true, step{stopKubelet, "Stop " + j.Kubelet.Unit + ", and keep it from starting", (*move).stopKubelet}},
		{true, step{recordPods, "Record the pods that run", (*move).recordOldPods}},
		{true, step{stopPods, stop, (*move).stopOldPods}},
		{j.From == criDockerd, step{stopCRIDockerd, "Stop and disable " + list(unitNames(j.OldUnits, every)), (*move).stopCRIDockerd}},
		{len(j.PluginFiles) > 0, step{
			disablePlugin, fmt.Sprintf("Turn the CRI plugin off in %s, and restart %s", list(paths(j.PluginFiles)), j.ContainerdUnit), (*move).disablePlugin,
		}},
		{true, step{startCriserver, start, (*move).startCriserver}},
		{true, step{checkAgain, "Check the node again", (*move).checkAgain}},
		{true, step{pointKubelet, "Set the endpoint in " + list(paths(j.KubeletFiles)), (*move).pointKubelet}},
		{true, step{startKubelet, "Start " + j.Kubelet.Unit, (*move).startKubelet}},
		{true, step{waitForPods, "Wait until the pods run", (*move).waitOnCriserver}},
	})
}

// backSteps undo as much as the move has begun.
func (j *journal) backSteps() []step {
	stop := "Stop and remove criserver's pods"
	if j.keepsAdopted() {
		stop = "Stop and remove the pods in which criserver has started something"
	}
	// Only kubelet starts pods, so until it has been started criserver has none of its own.
	return needed([]optional{
		{j.began(stopKubelet), step{stopKubelet, "Stop " + j.Kubelet.Unit + ", and keep it from starting", (*move).stopKubelet}},
		{j.Phase == rollingBack, step{recordPods, "Record the pods that run", (*move).recordOurPods}},
		{j.began(startKubelet), step{stopPods, stop, (*move).stopOurPods}},
		{j.began(startCriserver), step{stopCriserver, "Stop and disable criserver", (*move).stopCriserver}},
		{j.began(pointKubelet), step{pointKubelet, "Restore the endpoint in " + list(paths(j.KubeletFiles)), (*move).pointKubeletBack}},
		{j.began(stopKubelet), step{startOldServer, "Start " + j.From.String(), (*move).startOldServer}},
		{true, step{restoreSettings, "Put back what was at " + list(paths(j.SettingsFiles)), (*move).restoreSettings}},
		{j.began(stopKubelet), step{startKubelet, "Start " + j.Kubelet.Unit, (*move).startKubelet}},
		{j.began(stopKubelet), step{waitForPods, "Wait until the pods run", (*move).waitOnOldServer}},
	})
}

func (j *journal) keepsAdopted() bool { return j.Adopt && j.Phase == undoing }

// list joins names for a sentence.
func list(names []string) string {
	if len(names) < 2 {
		return strings.Join(names, "")
	}
	last := len(names) - 1
	return strings.Join(names[:last], ", ") + " and " + names[last]
}
