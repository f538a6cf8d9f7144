package docker

// The files named bypass_* hold all that this backend does behind the Engine API: to Docker's containerd,
// its data root, shims, /proc, cgroups and mounts. Whatever they change or remove is found by the ID of
// one of our containers, apart from an image's pin. Pods work without Docker's containerd, and then lack
// the rows marked with a star. docs/docker.md has the same list for operators.
//
//	File         What it does, and why the API cannot                               Docker
//	containerd*  Follows task events. It hears of a process before Docker's start   all
//	             returns, so that CNI can run meanwhile. Reads a running container's
//	             OCI spec for a verbose status, and sees whether the CRI plugin is on.
//	exit*        Saves each exit event, and corrects an exit code that dockerd      all
//	             lost when it was killed, or made up for a slow shim. Finds
//	             an exit that dockerd missed when containerd restarted.
//	processes    Kills the OCI runtime, because a start cannot be cancelled; what   all
//	             a killed dockerd has forgotten; orphans* that hold it up; and a
//	             container to be removed, which is quicker than a request.
//	shim*        Guards the socket of a pod's shim during a start, or containerd    24 and later
//	             would replace a shim that is slow.
//	exec         Kills an exec, also* one that dockerd has forgotten, and sees      all
//	             its end while its output is still unread.
//	leftovers    Frees the cgroup, directory, root mount, and* the task, shim and   all
//	             layer that a killed dockerd left of a container that we remove.
//	cgroup       Works out a container's cgroup, and writes the limits for which    all
//	             the API has no field.
//	mounts       Makes the mounts that the API cannot describe.                     all
//	logs         Finds the json-file log.                                           all
//	layers       Finds the writable layer and the images' filesystem.               containerd store
//	             Reads what an image's layer takes on disk.                         all
//	images*      Follows the images' records, because an inspect lists them all.    containerd store
//	pins*        Reads an image's pin, and restores it after a pull.                containerd store
//	downloads    Sees whether another download may be holding up a pull.            classic store;
//	                                                                                containerd store*
//	                                                                                from 29.7
