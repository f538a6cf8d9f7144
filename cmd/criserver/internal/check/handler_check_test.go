package check

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/criserver/criserver/internal/backend"
	"github.com/criserver/criserver/internal/config"
)

func TestAFindingNamesItsHandlerUnlessThatIsTheDefault(t *testing.T) {
	m := soundMachine()
	missing := backend.HandlerRuntime{Binary: "/absent"}
	m.config.RuntimeHandlers = map[string]config.Handler{"nvidia": {}}
	m.facts.Handlers = []backend.Handler{{Resolved: "runc"}, {Name: "runc", Runtime: missing}, {Name: "nvidia", Runtime: missing}}
	m.facts.HandlerFaults = []backend.HandlerFault{{Handler: "kata", Problem: "kata is off"}, {Handler: "crun", Default: true, Problem: "crun is off"}}
	report, handlers := m.check(t), map[string]string{}
	for _, finding := range problems(report) {
		assert.Equal(t, Error, finding.Level, finding.Message)
		handlers[finding.Message] = report.OnlyForHandler[finding]
	}
	assert.Equal(t, map[string]string{
		"kata is off": "kata",
		"crun is off": "",
		"nvidia: its binary /absent is missing, or is not executable":             "nvidia",
		"runc (the default): its binary /absent is missing, or is not executable": "",
	}, handlers)
}
