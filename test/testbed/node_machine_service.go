package testbed

import (
	"context"
	"fmt"
	"io"
	netrpc "net/rpc"
	"sync"
)

// MachinePatience is how long [Machine.Run] waits. A command there may itself wait for a whole cluster.
const MachinePatience = 8 * Patience

const machineServiceName = "Machine"

// pair is this node's connections, where there are two nodes.
var pair struct {
	// first and second are set on the first node, which drives itself as it does the other.
	first, second *netrpc.Client
	// toFirst is set on the second node.
	toFirst io.ReadWriteCloser
}

// serveMachine is what the second node runs in place of the tests.
func serveMachine() int {
	serveCalls(pair.toFirst)
	return 0
}

// serveCalls carries out the calls of a [Machine] until the connection closes.
func serveCalls(conn io.ReadWriteCloser) {
	server := netrpc.NewServer()
	if err := server.RegisterName(machineServiceName, &machineService{started: map[string]startedProgram{}}); err != nil {
		panic(err)
	}
	server.ServeConn(conn)
}

// machineService has the methods of [Machine], in the form that net/rpc wants.
type machineService struct {
	mu      sync.Mutex
	started map[string]startedProgram
}

type startedProgram struct {
	*program
	// logOffset skips what earlier programs of that name logged.
	logOffset int
}

func (*machineService) Run(command []string, result *Result) (err error) {
	ctx, cancel := context.WithTimeout(context.Background(), MachinePatience)
	defer cancel()
	*result, err = runCommand(ctx, command[0], command[1:]...)
	return err
}

func (s *machineService) Start(nameAndCommand []string, _ *struct{}) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	name := nameAndCommand[0]
	if last, ok := s.started[name]; ok && last.pid() != 0 {
		return fmt.Errorf("%s is running already", name)
	}
	p := newProgram(name, func(context.Context) error { return nil })
	s.started[name] = startedProgram{p, len(p.log())}
	return p.restartAs(launch{command: nameAndCommand[1:]})
}

func (s *machineService) find(name string) (startedProgram, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	p, ok := s.started[name]
	if !ok {
		return p, fmt.Errorf("%s was never started", name)
	}
	return p, nil
}

func (s *machineService) Stop(name string, _ *struct{}) error {
	p, err := s.find(name)
	if err != nil {
		return err
	}
	return p.stop()
}

func (s *machineService) Progress(name string, progress *Progress) error {
	p, err := s.find(name)
	if err != nil {
		return err
	}
	// The exit is read first, so that the output of a program that has exited is whole.
	progress.Exited = p.pid() == 0
	progress.Output = p.log()[p.logOffset:]
	p.mu.Lock()
	defer p.mu.Unlock()
	progress.ExitCode = p.exitCode
	return nil
}

func (*machineService) LogTails(_ struct{}, tails *string) error {
	*tails = logTails(nil)
	return nil
}
