package pauseprogram

import _ "embed" // for the profile

// Seccomp is a profile for a known pause program under runc or crun, in the JSON that Docker takes.
// It allows only calls that Docker's default allows. The OCI runtime compiles a profile at every start,
// in a time that grows with its calls and its architectures, so this one has only the native architecture.
//
// Its rules are, in order, for:
//   - the pause programs;
//   - the start and the exit of a static program, with glibc or musl;
//   - the OCI runtime, which installs the filter before it waits for the start and closes its files
//     (Init in runc's libcontainer/standard_init_linux.go);
//   - the Go runtime, which runs in runc until then.
//
// Any other call fails with ENOSYS, as on an older kernel, so a newer C library falls back on these.
//
//go:embed seccomp.json
var Seccomp string
