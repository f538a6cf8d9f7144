package stats

import (
	"errors"
	"os"
	"runtime"
	"strconv"
	"strings"

	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"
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
	c.pins.RLock()
	defer c.pins.RUnlock()
	result := make(chan []byte, 1)
	go readNetDev(pod.NetNS, result)
	return parseNetDev(string(<-result))
}

// readNetDev visits a namespace, and must have a goroutine to itself: if its thread cannot come
// back, the thread stays locked and ends with it.
func readNetDev(namespace string, result chan<- []byte) {
	runtime.LockOSThread()
	if unix.Gettid() == unix.Getpid() {
		// /proc/self shows the main thread's namespaces, so keep that one busy and use another.
		other := make(chan []byte, 1)
		go readNetDev(namespace, other)
		result <- <-other
		runtime.UnlockOSThread()
		return
	}
	var text []byte
	err := enterNetwork(namespace)
	if err == nil {
		text, err = os.ReadFile("/proc/thread-self/net/dev")
		if enterNetwork("/proc/self/ns/net") == nil {
			runtime.UnlockOSThread()
		}
	} else {
		runtime.UnlockOSThread()
	}
	if err != nil {
		logrus.WithError(err).Debugf("The interfaces in %s cannot be read", namespace)
	}
	result <- text
}

func enterNetwork(namespace string) error {
	fd, err := unix.Open(namespace, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	return errors.Join(unix.Setns(fd, unix.CLONE_NEWNET), unix.Close(fd))
}

// parseNetDev reads /proc/net/dev, and leaves out the loopback interface.
func parseNetDev(text string) []netInterface {
	var interfaces []netInterface
	for line := range strings.Lines(text) {
		name, rest, _ := strings.Cut(line, ":")
		name = strings.TrimSpace(name)
		columns := strings.Fields(rest)
		if len(columns) < 16 || name == "lo" {
			continue
		}
		interfaces = append(interfaces, netInterface{
			// A reply that holds a string which is not UTF-8 cannot be sent.
			name:     strings.ToValidUTF8(name, "\uFFFD"),
			received: parseTraffic(columns),
			sent:     parseTraffic(columns[8:]),
		})
	}
	return interfaces
}

func parseTraffic(columns []string) traffic {
	var t traffic
	for i, counter := range []*uint64{&t.bytes, &t.packets, &t.errors, &t.dropped} {
		*counter, _ = strconv.ParseUint(columns[i], 10, 64)
	}
	return t
}
