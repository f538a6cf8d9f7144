package stats

import (
	"maps"
	"slices"
	"strings"

	"github.com/prometheus/procfs"
	"github.com/sirupsen/logrus"

	"github.com/criserver/criserver/internal/host/nsthread"
)

type netInterface struct {
	name           string
	received, sent traffic
}

type traffic struct{ bytes, packets, errors, dropped uint64 }

// interfaces reads the counters of a pod's interfaces. Those of the host's network are not a pod's.
func (c *Collector) interfaces(pod Pod) []netInterface {
	if pod.NetNS == "" || !pod.ready() {
		return nil
	}
	c.namespaceReads.RLock()
	defer c.namespaceReads.RUnlock()
	var interfaces []netInterface
	err := nsthread.InNetwork(pod.NetNS, func() (err error) {
		interfaces, err = readInterfaces("/proc/thread-self")
		return err
	})
	if err != nil {
		logrus.WithError(err).Debugf("The interfaces in %s cannot be read", pod.NetNS)
	}
	return interfaces
}

// readInterfaces reads net/dev under procDir. It sorts by name, and leaves out the loopback interface.
func readInterfaces(procDir string) (interfaces []netInterface, err error) {
	proc, err := procfs.NewFS(procDir)
	if err != nil {
		return nil, err
	}
	devices, err := proc.NetDev()
	delete(devices, "lo")
	for _, name := range slices.Sorted(maps.Keys(devices)) {
		d := devices[name]
		interfaces = append(interfaces, netInterface{
			// The kernel allows any bytes in a name, but gRPC fails a whole reply over a string that is not UTF-8.
			name:     strings.ToValidUTF8(name, "\uFFFD"),
			received: traffic{d.RxBytes, d.RxPackets, d.RxErrors, d.RxDropped},
			sent:     traffic{d.TxBytes, d.TxPackets, d.TxErrors, d.TxDropped},
		})
	}
	return interfaces, err
}
