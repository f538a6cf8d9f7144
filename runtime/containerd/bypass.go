package containerd

// The files named bypass_* hold all that this backend does behind containerd's API: to shims, /proc,
// cgroups, the OCI runtime and a snapshotter's files. Whatever they change or remove is found by the ID
// of one of our containers or pods, or is a snapshot that we prepared. docs/containerd.md has the same list for operators.
//
//	File       What it does, and why the API cannot                                Versions
//	shim       Waits for an exit at the shim while the daemon is away, because     1.7 and later
//	           the daemon discards the exit when it starts again.
//	shim       Guards the shim's socket during a create, or the daemon would       all
//	           replace a shim that is slow.
//	output     Sees in /proc that the shim has closed its files. The API shows     all
//	           that only by deleting the task, which costs time and the exit.
//	output     Copies a stream that the shim gave up at a failed write.            all
//	kill       Kills the OCI runtime, because a start cannot be cancelled; an      all
//	           exec's children; and a task, which is quicker than a request.
//	leftovers  Frees the processes, cgroup, shim and OCI runtime state of a        all
//	           create that was cut short, for which the daemon has no task.
//	cgroup     Writes the huge-page limits that runc's update ignores, and         all
//	           checks the process whose PID namespace is to be joined.
//	overlay    Removes the kernel's mark from a volatile layer, so that a start    all, on Linux 5.10
//	           can be tried again.                                                 and later
//	sync       Syncs the filesystem of a layer that the daemon has unpacked,       all
//	           because not every differ does so when asked.
//	unpack     Writes layers into overlayfs' directories while they arrive. The    all
//	           API unpacks only a blob that the daemon has whole.
//	features   Runs the OCI runtime's features command.                            1.x
