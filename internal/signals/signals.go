// Package signals translates between CRI's signal names and the kernel's numbers.
package signals

import (
	"strings"
	"syscall"

	"github.com/moby/sys/signal"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/criserver/criserver/internal/errclass"
)

var spelling = strings.NewReplacer("SIGNAL_", "", "PLUS", "+", "MINUS", "-")

// Stop returns a container's stop signal: the request's, else the image's, else SIGTERM.
func Stop(asked runtimeapi.Signal, ofImage string) (syscall.Signal, error) {
	field, name := "stop_signal", spelling.Replace(asked.String())
	if asked == runtimeapi.Signal_SIGNAL_RUNTIME_DEFAULT {
		if ofImage == "" {
			return syscall.SIGTERM, nil
		}
		field, name = "the image's STOPSIGNAL", ofImage
	}
	number, err := signal.ParseSignal(name)
	if err != nil || byNumber[number] == runtimeapi.Signal_SIGNAL_RUNTIME_DEFAULT {
		return 0, errclass.Invalid.Errorf("%s %q is not a signal", field, name)
	}
	return number, nil
}

// ToCRI names a signal. Of two names for one number it gives the usual one.
func ToCRI(number syscall.Signal) runtimeapi.Signal { return byNumber[number] }

var byNumber = func() map[syscall.Signal]runtimeapi.Signal {
	table := map[syscall.Signal]runtimeapi.Signal{}
	for value, name := range runtimeapi.Signal_name {
		if number, err := signal.ParseSignal(spelling.Replace(name)); err == nil {
			table[number] = runtimeapi.Signal(value)
		}
	}
	table[syscall.SIGABRT] = runtimeapi.Signal_SIGNAL_SIGABRT
	table[syscall.SIGCHLD] = runtimeapi.Signal_SIGNAL_SIGCHLD
	table[syscall.SIGIO] = runtimeapi.Signal_SIGNAL_SIGIO
	return table
}()
