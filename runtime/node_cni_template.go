package runtime

import (
	"github.com/sirupsen/logrus"

	"github.com/criserver/criserver/internal/cniconf"
	"github.com/criserver/criserver/internal/errclass"
)

// writeCNITemplate gives a node with no CNI configuration the template's. An earlier result is replaced only
// when the CIDRs have changed, because add-ons such as Istio's chain their plugin into that file.
func (s *Service) writeCNITemplate(cidrs []string, changed bool) error {
	template, dir := cniconf.Template(s.options.CNIConfTemplate), s.options.CNIConfDir
	if template == "" || len(cidrs) == 0 {
		return nil
	}
	wrote, err := template.Write(dir, cidrs, changed)
	if err != nil {
		return errclass.WrongState.Errorf("cni-conf-template: %w", err)
	}
	if wrote {
		logrus.WithField("podCIDRs", cidrs).Infof("Wrote %s in %s from %s", cniconf.RenderedFile, dir, template)
	}
	return nil
}
