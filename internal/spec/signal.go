package spec

import (
	"strings"
	"syscall"

	"github.com/moby/sys/signal"
	"github.com/sirupsen/logrus"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/errclass"
)

var signalSpelling = strings.NewReplacer("SIGNAL_", "", "PLUS", "+", "MINUS", "-")

// StopSignal returns a container's stop signal: the request's, else the image's, else SIGTERM.
// Nothing checks an image's before it is published, so one that is no signal is passed over.
func StopSignal(asked runtimeapi.Signal, ofImage string) (syscall.Signal, error) {
	if asked != runtimeapi.Signal_SIGNAL_RUNTIME_DEFAULT {
		number, valid := parseSignal(signalSpelling.Replace(asked.String()))
		if !valid {
			return 0, errclass.Invalid.Errorf("stop_signal %s is not a signal on this node", asked)
		}
		return number, nil
	}
	if number, valid := parseSignal(ofImage); valid {
		return number, nil
	}
	if ofImage != "" {
		logrus.Warnf("An image's STOPSIGNAL %.256q is not a signal, so its container will be stopped with SIGTERM", ofImage)
	}
	return syscall.SIGTERM, nil
}

func parseSignal(name string) (number syscall.Signal, valid bool) {
	number, err := signal.ParseSignal(name)
	return number, err == nil && criSignals[number] != runtimeapi.Signal_SIGNAL_RUNTIME_DEFAULT
}

// SignalToCRI names a signal. Of two names for one number it gives the usual one.
func SignalToCRI(number syscall.Signal) runtimeapi.Signal { return criSignals[number] }

var criSignals = func() map[syscall.Signal]runtimeapi.Signal {
	table := map[syscall.Signal]runtimeapi.Signal{}
	for value, name := range runtimeapi.Signal_name {
		if number, err := signal.ParseSignal(signalSpelling.Replace(name)); err == nil {
			table[number] = runtimeapi.Signal(value)
		}
	}
	table[syscall.SIGABRT] = runtimeapi.Signal_SIGNAL_SIGABRT
	table[syscall.SIGCHLD] = runtimeapi.Signal_SIGNAL_SIGCHLD
	table[syscall.SIGIO] = runtimeapi.Signal_SIGNAL_SIGIO
	return table
}()
