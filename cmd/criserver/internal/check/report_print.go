package check

import (
	"encoding/json"
	"fmt"
	"io"
	"strings"
)

// WriteText prints each finding on a line, with its fix below it.
func (r *Report) WriteText(out io.Writer) error {
	var text strings.Builder
	row := func(level Level, check, lines string) {
		for line := range strings.SplitSeq(lines, "\n") {
			fmt.Fprintf(&text, "%-8s %-15s %s\n", level, check, line)
			level, check = "", ""
		}
	}
	for _, finding := range r.Findings {
		row(finding.Level, finding.Check, finding.Message)
		if finding.Fix != "" {
			row("", "", "Fix: "+finding.Fix)
		}
	}
	if r.PodsCanRun() {
		text.WriteString("\nPods can run on this node.\n")
	}
	_, err := io.WriteString(out, text.String())
	return err
}

// WriteJSON prints the verdict and the findings as one object.
func (r *Report) WriteJSON(out io.Writer) error {
	encoder := json.NewEncoder(out)
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	return encoder.Encode(struct {
		PodsCanRun bool      `json:"podsCanRun"`
		Findings   []Finding `json:"findings"`
	}{r.PodsCanRun(), r.Findings})
}
